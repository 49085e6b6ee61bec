"""From a model's name and a user's data to a model and a task that are known to fit each other."""

import hashlib
import logging
import zlib
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers.utils import cached_file

from fastbert.data.labelled.inputs import Splitter
from fastbert.data.labelled.labels import label_key
from fastbert.data.labelled.options import Options
from fastbert.data.labelled.source import TaskSource
from fastbert.data.tokenizer import is_cased, load_tokenizer
from fastbert.errors import require
from fastbert.model import loading
from fastbert.tasks.choice import Choice
from fastbert.tasks.classify import Classify
from fastbert.tasks.fill import Fill
from fastbert.tasks.qa import QA
from fastbert.tasks.regress import Regress
from fastbert.tasks.tag import Tag
from fastbert.tasks.task import Objective, Task, label_names, named_labels

OBJECTIVES: dict[str, type[Objective]] = {
    "classify": Classify,
    "regress": Regress,
    "tag": Tag,
    "choice": Choice,
    "qa": QA,
}
# Room for a pair, with its special tokens.
SHORTEST_SEQUENCE = 8
log = logging.getLogger(__name__)


class Start(NamedTuple):
    """What a run begins with."""

    model: Any
    training: Any
    contents: dict[str, str]
    """Fingerprints, for a resumed run to check."""


def objective_of(config: Any) -> type[Objective]:
    """That which a saved model's head is for."""
    kind = next((kind for kind in OBJECTIVES.values() if kind.head == loading.saved_head(config)), Fill)
    return Regress if kind is Classify and config.num_labels == 1 else kind


def load_splitter(name: str, config: Any, seq_len: int | None, masks: bool = False) -> Splitter:
    tokenizer = load_tokenizer(name)
    if seq_len is None:
        seq_len = min(tokenizer.model_max_length, loading.usable_positions(config))
    require(seq_len >= SHORTEST_SEQUENCE, f"--seq_len must be at least {SHORTEST_SEQUENCE}, not {seq_len}")
    loading.check_fits(config, name, seq_len, len(tokenizer), pairs=False)
    return Splitter(tokenizer, seq_len, masks)


def load_trained(
    name: str, config: Any, seq_len: int | None, source: TaskSource, **given: Any
) -> tuple[Any, Objective]:
    """A model to use as it is. `source` is then read as the model remembers, or as `given`."""
    kind = objective_of(config)
    source.options, source.model_labels = replace(Options.load(config, name), **given), label_names(config)
    several = config.problem_type == "regression" and config.num_labels > 1
    require(not several, f"--model {name} gives several numbers for a text, and only one is supported")
    objective = kind(config, load_splitter(name, config, seq_len, kind.reads_masks))
    model, fresh = loading.load_model(loading.model_class(config, kind.head), name, config)
    if isinstance(objective, Fill):
        objective.nsp = has_trained_nsp(model, fresh)
        fresh = {key for key in fresh if key.startswith(loading.masked_lm_prefixes(model))}
    # A head with random weights never answers.
    require(not fresh, f"--model {name} has no trained head: give it to `fastbert finetune` or `fastbert embed`")
    return model, objective


def has_trained_nsp(model: Any, fresh: set[str]) -> bool:
    prefixes = loading.next_sentence_prefixes(model)
    return loading.has_next_sentence(model.config) and not any(key.startswith(prefixes) for key in fresh)


def _kept_labels(earlier: Any, kind: type[Objective], names: list[str]) -> list[str] | None:
    """The labels in the order of the model's own head, if that is for the same objective and labels."""
    if objective_of(earlier) is not kind:
        return None
    if kind not in (Classify, Tag):
        return names
    spellings = {label_key(name).removeprefix("label_"): name for name in names}
    own = [label_key(name).removeprefix("label_") for name in label_names(earlier)]
    return [spellings[key] for key in own] if sorted(own) == sorted(spellings) and len(own) == len(names) else None


def start_training(
    kind: type[Objective], name: str, source: TaskSource, *, seq_len: int, stride: int, dropout: float | None, seed: int
) -> Start:
    earlier = loading.load_config(name)
    source.remember(stride=stride)
    records = list(kind.read(source))
    source.require_examples(len(records))
    changes: dict[str, Any] = {"problem_type": None} | kind.head_settings(records, source)
    if kept := _kept_labels(earlier, kind, list(changes["label2id"])):
        changes |= named_labels(kept)
        source.remember(sorted_labels=Options.load(earlier, name).sorted_labels)
    config = loading.load_config(name, **changes)
    if dropout is not None:
        loading.set_dropout(config, dropout)
    splitter = load_splitter(name, config, seq_len)
    training = Task(kind(config, splitter), records, source, seed)
    source.options.save(config)
    torch.default_generator.manual_seed(seed)
    model, fresh = loading.load_model(
        loading.model_class(config, kind.head), name, config, ignore_mismatched_sizes=True
    )
    contents = model_fingerprint(name, model, fresh) | tokenizer_fingerprint(splitter.tokenizer)
    if kept:
        log.info("--model %s has a head for this task, which goes on learning", name)
    else:
        loading.reset_head(model)
    _tokenize_as_trained(splitter.tokenizer, seq_len, words=kind is Tag)
    return Start(model, training, contents)


def _tokenize_as_trained(tokenizer: Any, seq_len: int, words: bool) -> None:
    """So that transformers gives the saved model what training did: texts cut there, and a space before each word."""
    tokenizer.model_max_length = seq_len
    if words and isinstance(splitting := tokenizer.backend_tokenizer.pre_tokenizer, ByteLevel):
        splitting.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True


def scoring_task(objective: Objective, source: TaskSource, most: int | None = None) -> Task:
    """On at `most` that many of the source's records, from all through it."""
    records = list(objective.read(source))
    source.require_examples(len(records))
    count = min(most or len(records), len(records))
    return Task(objective, [records[number * len(records) // count] for number in range(count)], source)


def dev_task(training: Task, source: TaskSource) -> Task:
    """Its source is read as training's was."""
    source.options, source.model_labels = training.examples.source.options, training.objective.label_names
    dev = scoring_task(training.objective, source)
    trained_on = {record.content for record in training.examples.records}
    for record in dev.examples.records:
        if record.content in trained_on:
            source.note("rows that are also in --train, which flatter the scores", record.where)
    return dev


def model_fingerprint(name: str, model: Any, fresh: Container[str]) -> dict[str, str]:
    """Of the config and the weights that were loaded. A refusal to resume quotes the key."""
    digest = zlib.crc32(Path(str(cached_file(name, "config.json"))).read_bytes())
    for key, weight in sorted(model.named_parameters()):
        if key not in fresh:
            digest = zlib.crc32(weight.detach().contiguous().numpy(), digest)
    return {"model's folder": f"{digest:08x}"}


def tokenizer_fingerprint(tokenizer: Any) -> dict[str, str]:
    """Of what it does and not of its files, which another version of the library would write differently."""
    probe = tokenizer.backend_tokenizer.encode("Élan's 12 北京", add_special_tokens=False).ids
    described = sorted(tokenizer.get_vocab().items()), is_cased(tokenizer), probe
    return {"model's tokenizer": hashlib.sha256(ascii(described).encode()).hexdigest()}
