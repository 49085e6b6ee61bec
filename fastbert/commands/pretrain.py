import fastbert
from fastbert.commands import call, show
from fastbert.settings import PretrainSettings as Settings


def run(settings: Settings) -> None:
    show(call(fastbert.pretrain, settings))
