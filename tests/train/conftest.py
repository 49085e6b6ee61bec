import itertools
import json
import os
import shutil
import signal
from pydoc_data.topics import topics

import pytest

from fastbert.cli import main
from fastbert.data.corpus.stored import Corpus
from fastbert.runs.logs import RunLog
from fastbert.train.engine import Engine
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


def pretrain_arguments(corpus, start, output, **changes):
    flags = {"data": corpus, "model": start, "output": output, "seq_len": 64, "steps": 8, "lr": 1e-3, "eval_count": 4}
    flags |= {"batch_size": 6, "log_every": 1, "save_every": 3, "precision": "fp32", **changes}
    return ["pretrain", *(f"--{name}={value}" for name, value in flags.items())]


@pytest.fixture
def command(corpus, start, tmp_path):
    """The arguments of a short run into `tmp_path / output`."""
    return lambda output="run", **changes: pretrain_arguments(corpus, start, tmp_path / output, **changes)


@pytest.fixture(scope="session")
def whole(corpus, start, tmp_path_factory):
    """The folder of `command()` run to its end. Copy it to change it."""
    folder = tmp_path_factory.mktemp("whole")
    main(pretrain_arguments(corpus, start, folder))
    return folder


@pytest.fixture
def finished(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.fixture
def finetune(start, tmp_path):
    """The arguments of a fine-tuning run of four steps an epoch."""
    rows = [f"the {word} of line {number},{word}" for number in range(8) for word in ("class", "value")]
    (data := tmp_path / "labelled.csv").write_text("\n".join(["text,label", *rows]))

    def arguments(output="run", **changes):
        flags = {"task": "classify", "model": start, "train": data, "dev": data, "output": tmp_path / output}
        flags |= {"seq_len": 32, "batch_size": 4, "log_every": 1, "precision": "fp32", **changes}
        return ["finetune", *(f"--{name}={value}" for name, value in flags.items())]

    return arguments


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes longer than all the steps of a short run."""
    monkeypatch.setattr(RunLog, "_draw", lambda _: None)
    monkeypatch.setattr("fastbert.infer.review_files.draw_confusions", lambda *_: None)


@pytest.fixture
def after_step(monkeypatch):
    """`after_step(3, action)` calls `action(engine)` after the third step from now."""

    def arrange(step, action):
        steps, take_step = itertools.count(1), Engine.step

        def and_then(engine, *arguments):
            losses = take_step(engine, *arguments)
            if next(steps) == step:
                action(engine)
            return losses

        monkeypatch.setattr(Engine, "step", and_then)

    return arrange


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
def stop_at(after_step):
    """Runs a command, and sends it a signal that stops it after one of its steps."""

    def run(arguments, step, number=signal.SIGTERM):
        def send(_):
            assert callable(signal.getsignal(number)), "the signal would kill the tests"
            os.kill(os.getpid(), number)

        after_step(step, send)
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        assert stop.value.code == 128 + number

    return run


def logged(run, keys=("step", "loss", "lr", "grad_norm")):
    return [[json.loads(line)[key] for key in keys] for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def assert_same_run(left, right):
    assert weights(left) == weights(right) and logged(left) == logged(right)
    assert all((left / name).read_text() == (right / name).read_text() for name in ("results.json", "heldout.jsonl"))
