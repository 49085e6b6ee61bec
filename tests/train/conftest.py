import json
from pydoc_data.topics import topics

import pytest

from fastbert.cli import main
from fastbert.data.corpus.stored import Corpus
from tests.pretraining import small_model


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """About 150 examples of 64 tokens to an epoch."""
    folder = tmp_path_factory.mktemp("corpus")
    documents = [" ".join(text.split()[:130]) for _, text in sorted(topics.items())[:24]]
    (folder / "text.txt").write_text("\n\n".join(documents))
    main(["prepare", str(folder / "text.txt"), "--output", str(folder / "corpus"), "--vocab_size=300", "--workers=1"])
    return folder / "corpus"


@pytest.fixture(scope="session")
def start(tmp_path_factory, corpus):
    """A small model to train from, with the corpus's tokenizer."""
    folder, tokenizer = tmp_path_factory.mktemp("start"), Corpus.open(corpus).tokenizer
    small_model(dropout=0.1, vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def command(corpus, start, tmp_path):
    """The arguments of a short run into `tmp_path / output`."""

    def arguments(output="run", **changes):
        flags = {"data": corpus, "model": start, "output": tmp_path / output, "seq_len": 64, "steps": 8, "lr": 1e-3}
        flags |= {"batch_size": 6, "log_every": 1, "save_every": 3, "precision": "fp32", **changes}
        return ["pretrain", *(f"--{name}={value}" for name, value in flags.items())]

    return arguments


@pytest.fixture
def refusal(capsys):
    """Runs a command that must stop with a one-line cause, and returns that line."""

    def run(arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        out, err = capsys.readouterr()
        assert stop.value.code == 2 and not out and "Traceback" not in err
        assert err.splitlines()[-1].startswith("fastbert: ")
        return err.splitlines()[-1]

    return run


def logged(run, keys=("step", "loss", "lr", "grad_norm")):
    return [[json.loads(line)[key] for key in keys] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()
