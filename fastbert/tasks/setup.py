"""From a model's name and a user's data to a model and a task that are known to fit each other."""

import logging
import zlib
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.utils import cached_file

from fastbert.data.heldout import plain
from fastbert.data.settings import Split
from fastbert.errors import require
from fastbert.model import loading
from fastbert.tables.labelled.options import Options
from fastbert.tables.labelled.source import TaskSource
from fastbert.tasks.choice import Choice
from fastbert.tasks.classify import Classify
from fastbert.tasks.fill import Fill
from fastbert.tasks.heads import announce, choose_head
from fastbert.tasks.multilabel import Multilabel
from fastbert.tasks.qa import QA
from fastbert.tasks.regress import Regress
from fastbert.tasks.rerank import Rerank
from fastbert.tasks.splitting import BY_LABEL, NO_SPLIT, UNKNOWN, Rows, history
from fastbert.tasks.tag import Tag
from fastbert.tasks.task import Objective, Task, label_names
from fastbert.tasks.tokenizing import load_splitter, say_stride, tokenize_as_trained, tokenizer_fingerprint

OBJECTIVES: dict[str, type[Objective]] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "regress": Regress,
    "tag": Tag,
    "choice": Choice,
    "qa": QA,
}
log = logging.getLogger(__name__)


class Start(NamedTuple):
    """What a run begins with."""

    model: Any
    training: Any
    contents: dict[str, Any]
    """Fingerprints, for a resumed run to check."""
    heldout: Any = None
    """The task of the rows that were set aside, if any were."""
    head_kept: bool = False
    generator: torch.Generator | None = None
    """That of the first weights, for drawing more."""


def objective_of(config: Any) -> type[Objective]:
    """That which a saved model's head is for."""
    kind = next((kind for kind in OBJECTIVES.values() if kind.head == loading.saved_head(config)), Fill)
    if kind is Classify and config.problem_type == Multilabel.problem_type:
        return Multilabel
    if kind is Classify and config.num_labels == 1:
        return Rerank if Options.load(config, config.name_or_path).reranks else Regress
    return kind


def load_trained(
    name: str, config: Any, seq_len: int | None, source: TaskSource, **given: Any
) -> tuple[Any, Objective]:
    """A model to use as it is. `source` is then read as the model remembers, or as `given`."""
    kind = objective_of(config)
    if "stride" in given:
        require(kind.takes_stride, f"--stride is for classes, tags and questions, and --model {name} is for none")
        given["windows"] = True
    source.options, source.model_labels = replace(Options.load(config, name), **given), label_names(config)
    several = config.problem_type == "regression" and config.num_labels > 1
    require(not several, f"--model {name} gives several numbers for a text, and only one is supported")
    objective = kind(config, load_splitter(name, config, seq_len, kind.usual_seq_len))
    say_stride(objective, given.get("stride"))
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


def _set_aside(rows: Rows, split: str) -> tuple[set[int], str]:
    """A run that began by label goes on with just those rows."""
    name, advice = rows.source.name, "give --dev FILE to score on other data"
    either = f"{advice}, or --dev none to train on all"
    held, split = (rows.by_label(), split) if split == BY_LABEL else rows.heldout(either)
    if held:
        share = f"{len(held):,} of the {len(rows.records):,} rows of {name} are held out to score on"
        log.warning("%s, with copies and each query's rows kept together: %s", share, either)
    else:
        log.warning("%s has too few different rows to hold any out, so nothing is scored: %s", name, advice)
    return held, split


def start_training(
    kind: type[Objective], name: str, source: TaskSource, *, seq_len: int, stride: int | None, dropout: float | None,
    seed: int, split: str = NO_SPLIT, released: str | None = None,
) -> Start:  # fmt: skip
    """`released` is as `Rows` takes it."""
    earlier = loading.load_config(name)
    source.remember(seq_len=seq_len, stride=stride or Options.stride, windows=bool(stride))
    records = list(kind.read(source))
    source.require_examples(len(records))
    head = choose_head(kind, earlier, name, records, source)
    kind, config = head.kind, loading.load_config(name, **head.changes)
    if dropout is not None:
        loading.set_dropout(config, dropout)
    objective = kind(config, splitter := load_splitter(name, config, seq_len))
    say_stride(objective, stride)
    # Other labels are a sign of other data.
    rows = Rows(kind, records, source, history(config), released if head.kept or released != UNKNOWN else None)
    held, split = (set(), split) if split == NO_SPLIT else _set_aside(rows, split)
    rows.record(config, held, split)
    training = Task(objective, [record for row, record in enumerate(records) if row not in held], source, seed)
    scored = [records[row] for row in sorted(held)]
    heldout = Task(objective, scored, _read_as(training, source.heldout_part())) if held else None
    source.options.save(config)
    generator = torch.Generator().manual_seed(seed)
    model, fresh = loading.load_model(
        loading.model_class(config, kind.head), name, config, generator, ignore_mismatched_sizes=True
    )
    contents = model_fingerprint(name, model, fresh) | tokenizer_fingerprint(splitter.tokenizer)
    announce(head, earlier, config, name)
    if not head.kept:
        loading.reset_head(model, generator)
    tokenize_as_trained(splitter.tokenizer, seq_len, loading.usable_positions(config), words=kind is Tag)
    return Start(model, training, contents, heldout, head.kept)


def scoring_task(
    objective: Objective, source: TaskSource, most: int | None = None, split: Split | None = None,
    released: str | None = None,
) -> Task:  # fmt: skip
    """On at `most` that many of the source's records, from all through it."""
    records = list(objective.read(source))
    source.require_examples(len(records))
    earlier = history(objective.config)
    if split in ("heldout", "train"):
        advice = "score it on other data, or on all of this with --split all" if split == "heldout" else None
        splits: set[str | None] = {trained.split for trained in earlier} or {released}
        unsplit = f"--split heldout: the model is not known to have held out any of {source.name}: {advice}"
        require(not (advice and splits <= {NO_SPLIT, UNKNOWN}), unsplit)
        held, _ = Rows(type(objective), records, source, earlier, released).heldout(advice)
        records = [record for row, record in enumerate(records) if (row in held) == (split == "heldout")]
        require(records, f"--split {split}: {source.name} has too few different rows to hold any out")
    elif not split and (earlier or released):
        advice = ". If a tenth was held out, --split heldout scores that"
        Rows(type(objective), records, source, earlier, released).warn_if_seen(advice)
    count = min(most or len(records), len(records))
    return Task(objective, [records[number * len(records) // count] for number in range(count)], source)


def _read_as(training: Task, source: TaskSource) -> TaskSource:
    source.options, source.model_labels = training.examples.source.options, training.objective.label_names
    return source


def dev_task(training: Task, source: TaskSource) -> Task:
    """Its source is read as training's was."""
    _read_as(training, source)
    dev = scoring_task(objective := training.objective, source, split="all")
    if earlier := history(objective.config)[:-1]:
        Rows(type(objective), dev.examples.records, source, earlier).warn_if_seen("")
    trained_on = {tuple(map(plain, record.content)) for record in training.examples.records}
    for record in dev.examples.records:
        if tuple(map(plain, record.content)) in trained_on:
            source.note("rows that are also in --train, which flatter the scores", record.where)
    return dev


def model_fingerprint(name: str, model: Any, fresh: Container[str]) -> dict[str, str]:
    """Of the config and the weights that were loaded. A refusal to resume quotes the key."""
    digest = zlib.crc32(Path(str(cached_file(name, "config.json"))).read_bytes())
    for key, weight in sorted(model.named_parameters()):
        if key not in fresh:
            digest = zlib.crc32(weight.detach().contiguous().numpy(), digest)
    return {"model's folder": f"{digest:08x}"}
