"""What the loop asks of a task. Examples are known by number, and a batch is a pure function of its numbers."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from fastbert.model.batch import Batch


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

    def metrics(self, outputs: Sequence[tuple[np.ndarray, Tensor]]) -> dict[str, float]:
        """From each batch's example numbers and outputs. Every example is there once, in no set order."""
