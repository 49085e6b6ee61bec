import fastbert
from fastbert.commands import show
from fastbert.settings import PretrainSettings as Settings


def run(settings: Settings) -> None:
    show(fastbert.pretrain(**vars(settings)))
