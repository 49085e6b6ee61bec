"""A task is an objective and some examples. Together they are what the training loop and inference take."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastbert.data.examples import Examples
from fastbert.data.inputs import Splitter
from fastbert.data.ragged import cumulative, ranges
from fastbert.model.batch import Batch, Outputs
from fastbert.model.loading import Head
from fastbert.tables.labelled.source import TaskSource
from fastbert.tasks.review import Review

# In the loss a label that the model lacks has this logit, whose probability is about the least that fp32 adds to 1.
UNSEEN_LOGIT = -16.0
LOSS_EXAMPLES = 256


class Objective:
    """What a model is asked for: its head, its loss, how its outputs become answers, and how those are scored.

    `outputs` and `loss_sum` may be captured in a CUDA graph. So they never wait for the device, know nothing of
    the examples but the batch, and allow for its slack.
    """

    head: ClassVar[Head | None]
    problem_type: ClassVar[str | None] = None
    """What transformers calls the loss of a head for sequences."""
    usual_seq_len: ClassVar[int | None] = None
    """The windows for a model that does not say at what length it was trained. None is as long as fits."""
    takes_stride: ClassVar[bool] = False
    pooled = False
    """There is one output for each example, in place of one for each row that the head reads."""
    outputs: Callable[..., Tensor]
    """From the model and a batch: in fp32, a row for each that the head reads, and then perhaps rows of slack."""

    def __init__(self, config: Any, splitter: Splitter) -> None:
        self.config, self.splitter = config, splitter

    @staticmethod
    def read(source: TaskSource) -> Iterable[Any]:
        """The source's records."""
        raise NotImplementedError

    @staticmethod
    def labels_of(record: Any) -> Sequence[str]:
        """The classes that a record is an example of."""
        return ()

    @staticmethod
    def split_texts(record: Any) -> Sequence[str]:
        """A text, or a query and what goes with it. Rows with the same text or query are held out together."""
        return record.content

    @classmethod
    def head_settings(cls, records: Sequence[Any], source: TaskSource) -> dict[str, Any]:
        """What the config of a model trained on these records must say."""
        return named_labels(["LABEL_0", "LABEL_1"])

    def examples(self, records: Sequence[Any], source: TaskSource) -> Examples:
        raise NotImplementedError

    @staticmethod
    def loss_sum(outputs: Tensor, batch: Batch) -> Tensor:
        """Over the terms that `batch.counts` counts."""
        raise NotImplementedError

    @classmethod
    def loss_sums(cls, model: Any, batch: Batch) -> Tensor:
        return cls.loss_sum(cls.outputs(model, batch), batch)[None]

    @staticmethod
    def as_trained(examples: Examples) -> Examples:
        """Held-out examples, with their sequences grouped as the loss groups them."""
        return examples

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        """One for each record, from the outputs of all the examples in order."""
        raise NotImplementedError

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        raise NotImplementedError

    def review(self, examples: Examples, outputs: Tensor) -> Review:
        raise NotImplementedError

    @property
    def label_names(self) -> list[str]:
        return label_names(self.config)


def label_names(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def named_labels(names: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}


def first_rows(hidden: Tensor, batch: Batch) -> Tensor:
    """Of the rows that are read, each sequence's first."""
    return hidden.index_select(0, batch.cu_read_rows[:-1])


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Task:
    """The loop's `TrainingData` and `ScoringData`. `seed` orders the epochs."""

    loss_names: tuple[str, ...] = ("loss",)

    def __init__(self, objective: Objective, records: Sequence[Any], source: TaskSource, seed: int = 0) -> None:
        self.objective, self.seed = objective, seed
        self.outputs, self.loss_sums = objective.outputs, objective.loss_sums
        self.examples = examples = objective.examples(records, source)
        self.count = len(examples.lengths)
        source.require_examples(self.count)
        source.tokens += examples.inputs.text_tokens
        source.unknown_tokens += int((examples.inputs.ids == objective.splitter.unknown_id).sum())

    @property
    def most_tokens(self) -> int:
        """In one example."""
        return self.objective.splitter.seq_len * int(self.examples.sequence_counts.max())

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.examples.lengths[numbers]

    def batch(self, numbers: np.ndarray) -> Batch:
        examples, inputs = self.examples, self.examples.inputs
        counts = examples.sequence_counts[numbers]
        sequences = ranges(examples.cu_sequences[numbers], counts)
        tokens = inputs.token_indices(sequences)
        rows = None if examples.is_read is None else np.flatnonzero(examples.is_read[tokens])
        labels = None if examples.token_labels is None else examples.token_labels[tokens[rows]]
        return Batch.pack(
            inputs.ids[tokens],
            inputs.type_ids[tokens],
            inputs.lengths[sequences],
            counts=(len(numbers if labels is None else labels),),
            read_rows=rows,
            token_labels=labels,
            targets=examples.batch_targets(numbers),
            cu_choices=None if examples.choices is None else cumulative(counts),
        )

    def steps_in_epoch(self, batch_size: int) -> int:
        return -(-self.count // batch_size)

    def step_numbers(self, step: int, batch_size: int) -> np.ndarray:
        epoch, turn = divmod(step - 1, self.steps_in_epoch(batch_size))
        return _epoch_order(self.seed, epoch, self.count)[turn * batch_size : (turn + 1) * batch_size]

    def outliers(self) -> list[int]:
        """The examples with the lowest and the highest target. One large number can outweigh all other rows."""
        targets = self.examples.targets
        return [] if targets is None or targets.ndim > 1 else [int(targets.argmin()), int(targets.argmax())]

    def _on(self, examples: Examples) -> "Task":
        task = copy.copy(self)
        task.examples = examples
        return task

    def without_heavy_classes(self) -> "Task":
        """With no class weight above 1: in a sample, one missed row of a rare class would outweigh all the others."""
        weights = self.examples.class_weights
        return self if weights is None else self._on(replace(self.examples, class_weights=weights.clip(max=1)))

    def in_order(self, outputs: Outputs) -> Tensor:
        """From each batch's example numbers and outputs: the outputs of all examples, with no slack."""
        counts = np.ones(self.count, np.int64) if self.objective.pooled else self.examples.read_counts
        starts, first = cumulative(counts), outputs[0][1]
        ordered = first.new_empty(int(starts[-1]), *first.shape[1:])
        for numbers, rows in outputs:
            ordered[ranges(starts[numbers], counts[numbers])] = rows[: counts[numbers].sum()]
        return ordered

    def review(self, outputs: Outputs) -> Review:
        return self.objective.review(self.examples, self.in_order(outputs))

    def _mean_loss(self, ordered: Tensor) -> float:
        """The loss that training lowers, from all the outputs in order."""
        grouped = self._on(examples := self.objective.as_trained(self.examples))
        cu_rows, total, terms = cumulative(examples.read_counts), 0.0, 0
        for start in range(0, len(examples.lengths), LOSS_EXAMPLES):
            end = min(start + LOSS_EXAMPLES, len(examples.lengths))
            batch, rows = grouped.batch(np.arange(start, end)), ordered[cu_rows[start] : cu_rows[end]]
            rows = F.pad(rows, (0, len(examples.source.unseen_labels)), value=UNSEEN_LOGIT)
            total, terms = total + float(self.objective.loss_sum(rows, batch)), terms + batch.counts[0]
        return total / max(terms, 1)

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        """If any output is not finite, no score is."""
        ordered = self.in_order(outputs)
        # NaN reaches both ends, and no mask as large as the outputs is made.
        if not ordered.numel() or torch.stack(ordered.aminmax()).isfinite().all():
            return self.objective.scores(self.examples, ordered) | {"loss": self._mean_loss(ordered)}
        return dict.fromkeys([*self.objective.scores(self.examples, torch.zeros_like(ordered)), "loss"], math.nan)
