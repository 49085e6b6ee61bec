import fastbert
from fastbert.commands import show
from fastbert.settings import EvaluateSettings as Settings


def run(settings: Settings) -> None:
    show(fastbert.evaluate(**vars(settings)))
