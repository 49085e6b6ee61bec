import fastbert
from fastbert.commands import show
from fastbert.errors import require
from fastbert.settings import EmbedSettings as Settings


def run(settings: Settings) -> None:
    require(settings.output, "--output is needed: the .npy file to write the vectors to")
    rows, width = fastbert.embed(**vars(settings)).shape
    show({"rows": rows, "width": width})
