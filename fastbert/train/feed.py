"""What a task supplies, and how its examples are split among ranks and passes, batched ahead of time, and scored.

Examples are known by number, and a batch is a pure function of its numbers.
"""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fastbert.iterators import ahead
from fastbert.model.batch import Batch, Outputs
from fastbert.progress import Bar
from fastbert.train.partition import BatchFunction
from fastbert.train.ranks import Ranks


class BatchSource(Protocol):
    def lengths(self, numbers: np.ndarray) -> np.ndarray: ...

    def batch(self, numbers: np.ndarray) -> Batch: ...


class TrainingData(BatchSource, Protocol):
    loss_names: tuple[str, ...]

    def step_numbers(self, step: int, batch_size: int) -> np.ndarray:
        """The examples of a step, counted from 1. There may be fewer than `batch_size`."""

    def loss_sums(self, model: Any, batch: Batch) -> Tensor:
        """Each loss summed over its terms, which `batch.counts` counts."""


class ScoringData(BatchSource, Protocol):
    count: int

    def outputs(self, model: Any, batch: Batch) -> Tensor: ...

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        """From each batch's example numbers and outputs. Every example is there once, in no set order."""


class Probe:
    """A run's first examples as ScoringData. Their loss tells a ruined model from one that overfits.

    `outliers` are further examples, without which a sample could misjudge the loss.
    """

    def __init__(
        self, training: TrainingData, steps: int, batch_size: int, most: int, outliers: Sequence[int] = ()
    ) -> None:
        first_steps = range(1, min(steps, math.ceil(most / batch_size)) + 1)
        first = np.concatenate([training.step_numbers(step, batch_size) for step in first_steps])[:most]
        self.training, self.numbers = training, np.union1d(first, np.array(outliers, np.int64))
        self.count = len(self.numbers)

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.training.lengths(self.numbers[numbers])

    def batch(self, numbers: np.ndarray) -> Batch:
        return self.training.batch(self.numbers[numbers])

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        return torch.stack([self.training.loss_sums(model, batch).cpu().double(), torch.tensor(batch.counts)])

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        sums, counts = torch.stack([output for _, output in outputs]).sum(0)
        return {"loss": float((sums / counts.clamp(min=1)).sum())}


class Share(NamedTuple):
    """This rank's part of some examples."""

    numbers: list[np.ndarray]
    batches: list[Batch]
    lengths: np.ndarray
    """Of all the examples, on every rank."""


def split_evenly(lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Positions for each part. Going back and forth from the longest gives the parts about equal tokens."""
    order = np.argsort(-lengths, kind="stable")
    turn = np.arange(len(order)) % (2 * parts)
    part = np.minimum(turn, 2 * parts - 1 - turn)
    return np.split(order[np.argsort(part, kind="stable")], np.bincount(part, minlength=parts).cumsum()[:-1])


def split_by_tokens(lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """For very uneven lengths: from the longest, each joins the part that has the fewest tokens so far."""
    totals, owners = np.zeros(parts, np.int64), np.empty(len(lengths), np.int64)
    for position in np.argsort(-lengths, kind="stable"):
        owners[position] = totals.argmin()
        totals[owners[position]] += lengths[position]
    return [np.flatnonzero(owners == part) for part in range(parts)]


def fewest_passes(lengths: np.ndarray, room: int, ranks: Ranks, most: int) -> int:
    """In which no rank's pass has more than `room` tokens, by `split_by_tokens`."""
    for passes in range(1, most):
        if all(lengths[part].sum() <= room for part in split_by_tokens(lengths, ranks.count * passes)):
            return passes
    return most


def make_share(
    source: BatchSource,
    numbers: np.ndarray,
    ranks: Ranks,
    passes: int,
    rounded: bool = False,
    split: Callable[[np.ndarray, int], list[np.ndarray]] = split_evenly,
) -> Share:
    """Collectives need every rank in every pass, so a pass with no example gets one that counts for nothing."""
    lengths = source.lengths(numbers)
    mine = [numbers[part] for part in split(lengths, ranks.count * passes)[ranks.rank :: ranks.count]]
    batches = []
    for part in mine:
        batch = source.batch(part if len(part) else numbers[:1])
        batch = batch if len(part) else replace(batch, counts=(0,) * len(batch.counts))
        batches.append((batch.rounded_up() if rounded else batch).pinned_for(ranks.device))
    return Share(mine, batches, lengths)


def all_outputs(
    apply: Callable[[BatchFunction, Batch], Tensor], data: ScoringData, ranks: Ranks, micro_size: int
) -> Outputs:
    """Runs the model over each example once, however many ranks share the work.

    `apply(function, batch)` stands for `function(model, batch)`, and takes a batch on the host.
    """
    size = micro_size * ranks.count
    starts = range(0, data.count, size)
    shares = ahead(lambda start: make_share(data, np.arange(start, min(start + size, data.count)), ranks, 1), starts)
    outputs, hidden = [], not (ranks.leader and os.isatty(2))
    with contextlib.closing(shares):
        for share in Bar(iterable=shares, desc="evaluating", total=len(starts), leave=False, delay=2, disable=hidden):
            output = apply(data.outputs, share.batches[0])
            if len(share.numbers[0]):
                outputs.append((share.numbers[0], output.cpu()))
    return [output for found in ranks.gather(outputs) for output in found]
