"""Small models, fine-tuned once for all the tests that use them."""

import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import BertConfig, BertForPreTraining, BertTokenizer

import fastbert
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.settings import LabelSettings, TextSettings
from fastbert.tasks.setup import OBJECTIVES, start_training
from tests import labelled_files as files

# A prime, so that no number of ranks or batch size divides it.
DEV_SIZE = 37
evaluate, predict, embed, finetune = (
    functools.partial(getattr(fastbert, name), precision="fp32")
    for name in ("evaluate", "predict", "embed", "finetune")
)


def arguments(command, **flags):
    values = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return [command, *(str(word) for name, words in values.items() for word in (f"--{name}", *words))]


def refused(cause):
    return pytest.raises(fastbert.InputError, match=cause)


def source_of(data, labelled=True, training=False, **flags):
    return TaskSource(data, (LabelSettings if labelled else TextSettings)(**flags), training=training)


def start(task, model, data, seq_len=64, stride=None, balanced=False, **flags):
    """The model and the task, as `finetune` begins with them."""
    source = source_of(data, training=True, **flags)
    source.balanced = balanced
    return start_training(OBJECTIVES[task], str(model), source, seq_len=seq_len, stride=stride, dropout=0, seed=0)[:2]


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def cases():
    return Path(__file__).parent / "cases"


@functools.cache
def _bert(root: Path):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(files.VOCABULARY), max_position_embeddings=64, initializer_range=0.1, **shape)
    BertForPreTraining(config).save_pretrained(root / "small-bert")
    BertTokenizer(vocab={token: n for n, token in enumerate(files.VOCABULARY)}).save_pretrained(root / "small-bert")
    return root / "small-bert"


@functools.cache
def _tuned(root: Path, task):
    folder = root / f"tuned-{task}"
    folder.mkdir(exist_ok=True)
    train, dev = files.write(folder, task, 320), files.write(folder, task, DEV_SIZE)
    flags = {"task": task, "model": _bert(root), "train": train, "dev": dev, "output": folder / "run"}
    flags |= {"seq_len": 64, "lr": 5e-3, "epochs": 4, "batch_size": 16, "dropout": 0, "eval_every": 0}
    return SimpleNamespace(flags=flags, results=finetune(**flags), model=folder / "run/model", dev=dev)


@pytest.fixture
def bert(tmp_path_factory):
    return _bert(tmp_path_factory.getbasetemp())


@pytest.fixture
def tuned(tmp_path_factory):
    """`tuned(task)` is a finished run of `finetune`."""
    return functools.partial(_tuned, tmp_path_factory.getbasetemp())
