"""From names and paths to a model and examples that are known to fit each other."""

import logging
from dataclasses import replace
from typing import Any

import torch

from fastbert.data.labelled.labels import label_key
from fastbert.data.read.source import DataSource
from fastbert.data.tokenizer import load_tokenizer
from fastbert.errors import require
from fastbert.model.loading import check_fits, load_config, load_model
from fastbert.tasks.finetuning.choice import Choice
from fastbert.tasks.finetuning.examples import Examples, Setup, named_labels
from fastbert.tasks.finetuning.fill import Fill
from fastbert.tasks.finetuning.inputs import Splitter
from fastbert.tasks.finetuning.options import Options
from fastbert.tasks.finetuning.qa import QA
from fastbert.tasks.finetuning.sentences import Classify, Regress
from fastbert.tasks.finetuning.tag import Tag
from fastbert.tasks.pretraining_setup import NSP_PARTS

TASKS: dict[str, type[Examples]] = {"classify": Classify, "regress": Regress, "tag": Tag, "choice": Choice, "qa": QA}
# Room for a pair, with its three special tokens.
SHORTEST_SEQUENCE = 8
log = logging.getLogger(__name__)


def task_of(config: Any) -> type[Examples]:
    """The task that a saved model's head is for."""
    architecture = (config.architectures or [""])[0]
    heads = (task for task in TASKS.values() if architecture.endswith(task.model_class.__name__.removeprefix("Bert")))
    task = next(heads, Fill)
    return Regress if task is Classify and config.num_labels == 1 else task


def _setup(name: str, config: Any, seq_len: int | None, options: Options) -> Setup:
    tokenizer = load_tokenizer(name)
    if seq_len is None:
        seq_len = min(tokenizer.model_max_length, config.max_position_embeddings)
    require(seq_len >= SHORTEST_SEQUENCE, f"--seq_len must be at least {SHORTEST_SEQUENCE}, not {seq_len}")
    check_fits(config, name, seq_len, len(tokenizer), pairs=False)
    return Setup(config, Splitter(tokenizer, seq_len), options)


def saved_setup(name: str, seq_len: int | None, **given: Any) -> Setup:
    """For a model to be used as it is. `given` overrules its saved options, except where it is None."""
    config = load_config(name)
    changes = {option: value for option, value in given.items() if value is not None}
    return _setup(name, config, seq_len, replace(Options.load(config, name), **changes))


def trained_model(name: str, config: Any) -> Any:
    """A head with random weights never answers."""
    task = task_of(config)
    several = config.problem_type == "regression" and config.num_labels > 1
    require(not several, f"--model {name} gives several numbers for a text, and only one is supported")
    model, fresh = load_model(task.model_class, name, config)
    if task is Fill and any(key.startswith(NSP_PARTS) for key in fresh):
        model.cls.seq_relationship, fresh = None, {key for key in fresh if not key.startswith(NSP_PARTS)}
    require(not fresh, f"--model {name} has no trained head: give it to `fastbert finetune` or `fastbert embed`")
    return model


def _kept_labels(earlier: Any, task: type[Examples], names: list[str]) -> list[str] | None:
    """The labels in the order of the model's own head, if that is for the same task and labels."""
    if task_of(earlier) is not task:
        return None
    if task not in (Classify, Tag):
        return names
    spellings = {label_key(name).removeprefix("label_"): name for name in names}
    own = [label_key(str(earlier.id2label[number])).removeprefix("label_") for number in range(earlier.num_labels)]
    return [spellings[key] for key in own] if sorted(own) == sorted(spellings) else None


def start_training(
    task: type[Examples], name: str, source: DataSource, *, seq_len: int, stride: int, dropout: float | None, seed: int
) -> tuple[Any, Examples]:
    """The model to train, and the examples to train it on."""
    records = list(task.read(source))
    source.require_examples(len(records))
    changes: dict[str, Any] = {"problem_type": None} | task.head_settings(records, source)
    kept = _kept_labels(load_config(name), task, list(changes["label2id"]))
    changes |= named_labels(kept) if kept else {}
    if dropout is not None:
        changes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout, "classifier_dropout": None}
    config = load_config(name, **changes)
    training = task(records, source, _setup(name, config, seq_len, Options(source.columns, stride)), seed)
    training.trained_options().save(config)
    # transformers then cuts texts where training did.
    training.splitter.tokenizer.model_max_length = seq_len
    torch.manual_seed(seed)
    model, _ = load_model(task.model_class, name, config, ignore_mismatched_sizes=True)
    if kept:
        log.info("--model %s has a head for this task, which goes on learning", name)
    else:
        # A head for other labels can have the same shape.
        head = model.qa_outputs if task is QA else model.classifier
        torch.nn.init.normal_(head.weight, std=config.initializer_range)
        torch.nn.init.zeros_(head.bias)
    return model, training


def scoring_data(task: type[Examples], source: DataSource, setup: Setup, most: int | None = None) -> Examples:
    """At `most` that many of the file's records, from all through it."""
    records = list(task.read(source))
    source.require_examples(len(records))
    count = min(most or len(records), len(records))
    return task([records[number * len(records) // count] for number in range(count)], source, setup)
