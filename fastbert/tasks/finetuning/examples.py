"""What the tasks share: a file's examples as numbered batches, to train on, to score or to answer."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbert.data.labelled.labels import count_labels, label_key
from fastbert.data.ragged import offsets, ranges
from fastbert.data.read.source import DataSource
from fastbert.errors import require
from fastbert.model.batch import Batch
from fastbert.tasks.finetuning.inputs import Inputs, Segments, Splitter
from fastbert.tasks.finetuning.options import Options

Outputs = Sequence[tuple[np.ndarray, Tensor]]
log = logging.getLogger(__name__)


class Setup(NamedTuple):
    """What examples need to know of the model that they are for."""

    config: Any
    splitter: Splitter
    options: Options


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Examples:
    """A task's `TrainingData` and `ScoringData`. An example is one sequence, unless the task says otherwise.

    `seed` is given only for training, where it orders the epochs.
    """

    model_class: ClassVar[Any]
    loss_names: tuple[str, ...] = ("loss",)
    inputs: Inputs

    def __init__(self, records: Sequence[Any], source: DataSource, setup: Setup, seed: int | None = None) -> None:
        self.records, self.source, self.seed = records, source, seed
        self.config, self.splitter, self.options = setup
        self.prepare()
        self.count = len(self.output_counts())
        source.require_examples(self.count)
        pairs = (self.inputs.first_lengths < self.inputs.lengths).any()
        require(self.config.type_vocab_size > 1 or not pairs, "--model has one segment embedding, and pairs need two")

    @staticmethod
    def read(source: DataSource) -> Iterable[Any]:
        """The file's records."""
        raise NotImplementedError

    @classmethod
    def head_settings(cls, records: Sequence[Any], source: DataSource) -> dict[str, Any]:
        """What the config of a model trained on these records must say."""
        return named_labels(["LABEL_0", "LABEL_1"])

    def trained_options(self) -> Options:
        """To save with a model that was trained on these examples."""
        return self.options

    def trained_setup(self) -> Setup:
        return Setup(self.config, self.splitter, self.trained_options())

    def prepare(self) -> None:
        """Sets `inputs`, and the targets if the source is labelled."""
        raise NotImplementedError

    def batch(self, numbers: np.ndarray) -> Batch:
        raise NotImplementedError

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        """Logits: `output_counts` rows for each example."""
        raise NotImplementedError

    def loss_sums(self, model: Any, batch: Batch) -> Tensor:
        raise NotImplementedError

    def answers(self, logits: Tensor) -> Iterator[dict[str, Any]]:
        """One for each record, from all examples' logits in order."""
        raise NotImplementedError

    def scores(self, logits: Tensor) -> dict[str, float]:
        raise NotImplementedError

    @property
    def most_tokens(self) -> int:
        """In one example."""
        return self.splitter.seq_len

    def output_counts(self) -> np.ndarray:
        return np.ones_like(self.inputs.lengths)

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.inputs.lengths[numbers]

    def steps_in_epoch(self, batch_size: int) -> int:
        return -(-self.count // batch_size)

    def step_numbers(self, step: int, batch_size: int) -> np.ndarray:
        epoch, turn = divmod(step - 1, self.steps_in_epoch(batch_size))
        return _epoch_order(self.seed, epoch, self.count)[turn * batch_size : (turn + 1) * batch_size]

    def by_length(self, tokens: int) -> list[np.ndarray]:
        """All the numbers, in passes of about `tokens`. On a CPU, neighbours of equal length attend as one batch."""
        lengths = self.lengths(np.arange(self.count))
        order = np.argsort(lengths, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // tokens)) + 1)

    def in_order(self, outputs: Outputs) -> Tensor:
        numbers, counts = np.concatenate([numbers for numbers, _ in outputs]), self.output_counts()
        starts = offsets(counts[numbers])[np.argsort(numbers)]
        return torch.cat([rows for _, rows in outputs])[ranges(starts, counts)]

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return self.scores(self.in_order(outputs))

    def fitted(self, place: str, segments: Segments) -> Segments:
        if sum(map(len, segments)) <= self.splitter.room(len(segments)):
            return segments
        self.source.note(f"texts cut short at --seq_len {self.splitter.seq_len}", place)
        return self.splitter.cut(segments)

    def segments(self) -> Iterator[tuple[str, Segments]]:
        """For records of texts: the place of each, and its texts' token ids."""
        ids = self.splitter.ids(text for record in self.records for text in record.texts)
        return ((record.place, [next(ids) for _ in record.texts]) for record in self.records)

    def whole_texts(self) -> Inputs:
        """For records of one text or a pair: a sequence for each."""
        return self.splitter.inputs(self.fitted(place, segments) for place, segments in self.segments())

    @property
    def label_names(self) -> list[str]:
        return [str(self.config.id2label[number]) for number in range(self.config.num_labels)]

    def label_numbers(self, labels: Sequence[tuple[str, str]]) -> np.ndarray:
        """From places and labels. Those that the model lacks get numbers beyond its own, so they count as wrong."""
        names = self.label_names
        numbers = {label_key(name): number for number, name in enumerate(names)}
        keys = {label: label_key(label) for label in dict.fromkeys(label for _, label in labels)}
        by_position = {str(number): number for number in range(len(names))}
        if numbers.keys().isdisjoint(by_position) and set(keys.values()) <= by_position.keys():
            # Data sets on the hub number their labels as its models do.
            log.warning("%s: labels 0, 1, ... are taken to be the model's %s", self.source.path, str(names)[:200])
            numbers = by_position
        known = f"{self.source.path} has none of the model's labels, which are {str(names)[:200]}"
        require(any(key in numbers for key in keys.values()), f"{known}; it has {str(list(keys))[:200]}")
        unseen = [key for key in dict.fromkeys(keys.values()) if key not in numbers]
        numbers |= {key: number for number, key in enumerate(unseen, len(names))}
        for place, label in labels if unseen else []:
            if (extra := numbers[keys[label]] - len(names)) >= 0:
                what = f"the label {label!r}" if extra < 10 else "other labels"
                self.source.note(f"uses of {what}, never seen in training, counted as wrong", place)
        return np.array([numbers[keys[label]] for _, label in labels], np.int64)


def label_settings(labels: Iterable[str], source: DataSource) -> dict[str, Any]:
    counts = count_labels(labels)
    names = list(counts)
    log.info("%s: %d labels: %s", source.path, len(names), ", ".join(f"{n!r} ({counts[n]:,})" for n in names[:30]))
    require(len(names) > 1, f"{source.path} has only the label {names[0]!r}, and training needs two or more")
    return named_labels(names)


def named_labels(names: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}


def spread(rows: Tensor, bounds: Tensor, width: int) -> Tensor:
    """Runs of logits as [runs, width, ...], filled out with minus infinity so that a softmax sees only its run."""
    places = bounds[:-1, None] + torch.arange(width, device=rows.device)
    places = torch.where(places < bounds[1:, None], places, len(rows))
    filled = torch.cat([rows, rows.new_full((1, *rows.shape[1:]), -torch.inf)])
    return filled.index_select(0, places.flatten()).unflatten(0, places.shape)
