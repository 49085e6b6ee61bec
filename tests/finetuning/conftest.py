import contextlib
import functools
import io
import json
import logging
from types import SimpleNamespace

import pytest
import torch
from transformers import BertConfig, BertForPreTraining

from fastbert.cli import main
from fastbert.data.labelled.settings import FileSettings, LabelSettings
from fastbert.data.read.source import DataSource
from fastbert.data.tokenizer import bert_tokenizer
from fastbert.tasks.finetuning.setup import TASKS, start_training
from tests.finetuning import files
from tests.train.conftest import refusal  # noqa: F401

# A prime, so that no number of ranks or batch size divides it.
DEV_SIZE = 37


def arguments(command, **flags):
    values = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return [command, *(str(word) for name, words in values.items() for word in (f"--{name}", *words))]


def run(command, **flags):
    """What the command prints, parsed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(arguments(command, precision="fp32", **flags))
    return json.loads(printed.getvalue() or "null")


def predictions(model, data, folder, **flags):
    run("predict", model=model, data=data, output=folder / "answers.jsonl", **flags)
    return [json.loads(line) for line in (folder / "answers.jsonl").read_bytes().splitlines()]


def source_of(path, labelled=True, **flags):
    return DataSource(str(path), (LabelSettings if labelled else FileSettings)(**flags))


def model_and_examples(task, model, path, seq_len=64, stride=128):
    return start_training(TASKS[task], str(model), source_of(path), seq_len=seq_len, stride=stride, dropout=0, seed=0)


@pytest.fixture(autouse=True)
def _no_stale_log():
    """An earlier command's handler writes to a stream that pytest has closed."""
    logging.getLogger("fastbert").handlers = []


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    shape = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(files.VOCABULARY), max_position_embeddings=64, initializer_range=0.1, **shape)
    BertForPreTraining(config).save_pretrained(folder)
    bert_tokenizer(files.VOCABULARY, cased=False).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tuned(bert, tmp_path_factory):
    """`tuned(task)` is a finished run of `fastbert finetune`."""

    @functools.cache
    def finetune(task):
        folder = tmp_path_factory.mktemp(task)
        train, dev = files.write(folder, task, 320), files.write(folder, task, DEV_SIZE)
        flags = {"task": task, "model": bert, "train": train, "dev": dev, "output": folder / "run"}
        flags |= {"seq_len": 64, "lr": 5e-3, "epochs": 4, "batch_size": 16, "dropout": 0}
        return SimpleNamespace(flags=flags, results=run("finetune", **flags), model=folder / "run/model", dev=dev)

    return finetune
