from fastbert.commands import call
from fastbert.errors import require
from fastbert.settings import PredictSettings as Settings


def run(settings: Settings) -> None:
    from fastbert.api import predict_to_file

    require(settings.output, "--output is needed: the file to write the answers to")
    call(predict_to_file, settings)
