import fastbert
from fastbert.commands import show
from fastbert.settings import FinetuneSettings as Settings


def run(settings: Settings) -> None:
    show(fastbert.finetune(**vars(settings)))
