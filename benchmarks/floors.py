"""The least work that each op must do: operations, and bytes with each input read and each output written once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    flops: float
    bytes: float


Passes = tuple[Work, ...]
"""Forward and backward."""


def floor_seconds(passes: Passes, ceilings: Mapping[str, float]) -> float:
    return sum(max(flops / ceilings["flops_per_s"], size / ceilings["bytes_per_s"]) for flops, size in passes)


@dataclass(frozen=True)
class Shape:
    lengths: np.ndarray
    labels: int
    width: int
    heads: int
    layers: int
    vocabulary: int
    itemsize: int

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def activation_bytes(self) -> int:
        return self.tokens * self.width * self.itemsize

    @property
    def parameter_runs(self) -> list[int]:
        """The sizes of the word table and of each layer's matrices, which is nearly all of a BERT."""
        return [self.vocabulary * self.width] + [12 * self.width**2] * self.layers

    def matmul(self, rows: int, depth: int, columns: int) -> Passes:
        flops, size = 2 * rows * depth * columns, (rows + columns) * depth * self.itemsize
        return Work(flops, size), Work(2 * flops, 2 * size)

    def attention(self) -> Passes:
        flops = 4 * self.width * float(np.square(self.lengths, dtype=np.float64).sum())
        return Work(flops, 4 * self.activation_bytes), Work(2 * flops, 8 * self.activation_bytes)

    def layer_norm(self) -> Passes:
        return Work(0, 3 * self.activation_bytes), Work(0, 4 * self.activation_bytes)

    def feed_forward(self) -> Passes:
        return self.matmul(self.tokens, self.width, 8 * self.width) + self.layer_norm()

    def softmax(self) -> Passes:
        return self.matmul(self.labels, self.width, self.vocabulary)

    def embedding(self) -> Passes:
        table = self.vocabulary * self.width * self.itemsize
        return Work(0, 2 * self.activation_bytes), Work(0, 2 * self.activation_bytes + table)

    def optimizer(self) -> Passes:
        """Three fp32 states in and out, the gradient twice (its norm comes first), and half-precision weights out."""
        return (Work(0, sum(self.parameter_runs) * (24 + 2 * self.itemsize + self.itemsize % 4)),)

    def step(self) -> dict[str, Passes]:
        """By part. The last layer needs only keys and values for rows that no loss reads."""
        width, full_layers, read = self.width, self.layers - 1, self.labels + len(self.lengths)
        last_layer = self.matmul(self.tokens, width, 2 * width) + self.matmul(read, width, 10 * width)
        return {
            "matmuls": self.matmul(self.tokens, width, 12 * width) * full_layers + last_layer,
            "attention": self.attention() * full_layers,
            "norms": self.layer_norm() * 2 * full_layers,
            "embeddings": self.embedding(),
            "head": self.softmax() if self.labels else (),
            "optimizer": self.optimizer(),
        }
