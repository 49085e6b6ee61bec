import fastbert
from fastbert.commands import call, show
from fastbert.settings import EvaluateSettings as Settings


def run(settings: Settings) -> None:
    show(call(fastbert.evaluate, settings))
