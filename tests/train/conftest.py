import json
import os
import signal
from pydoc_data.topics import topics

import pytest

from fastbert.cli import main
from fastbert.data.corpus.stored import Corpus
from fastbert.train.engine import Engine
from tests import DEVICE
from tests.pretraining import small_model
from tests.train import stages


@pytest.fixture(autouse=True)
def closing_engines():
    yield
    while stages.OPEN:
        stages.OPEN.pop().close()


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


@pytest.fixture
def stop_at(monkeypatch):
    """Runs a command, and sends it a signal that stops it after one of its steps."""

    def run(arguments, step, number=signal.SIGTERM):
        steps, take_step = iter(range(1, 1000)), Engine.step

        def interrupted(*args):
            # A GPU's figures, and the signal among them, are read one step late.
            if next(steps) == max(step - (DEVICE.type == "cuda"), 1):
                os.kill(os.getpid(), number)
            return take_step(*args)

        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(Engine, "step", interrupted)
            main(arguments)
        assert stop.value.code == 128 + number

    return run


def logged(run, keys=("step", "loss", "lr", "grad_norm")):
    return [[json.loads(line)[key] for key in keys] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()
