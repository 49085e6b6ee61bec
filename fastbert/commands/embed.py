import fastbert
from fastbert.commands import call, show
from fastbert.errors import require
from fastbert.settings import EmbedSettings as Settings


def run(settings: Settings) -> None:
    require(settings.output, "--output is needed: the .npy file to write the vectors to")
    rows, width = call(fastbert.embed, settings).shape
    show({"rows": rows, "width": width})
