import fastbert
from fastbert.commands import call, show
from fastbert.settings import FinetuneSettings as Settings


def run(settings: Settings) -> None:
    show(call(fastbert.finetune, settings))
