"""Batches as the encoder takes them: every real token in one row, and no padding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbert_kernels import Sequences

IGNORED = -100


class PackedTokens(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    token_type_ids: Tensor
    sequences: Sequences


class Rows(NamedTuple):
    """Some of the packed rows, in order, and how many of them each sequence has."""

    indices: Tensor
    sequences: Sequences


@dataclass(frozen=True)
class Batch:
    """A task's examples as named int64 vectors, with all that the host must know of them worked out ahead.

    Vectors named `*_labels` are padded with IGNORED and others with 0, except that those named `*_bounds` or
    `sequence_*`, which have an entry for each sequence, are never padded.
    """

    vectors: dict[str, Tensor]
    longest: int
    most_rows: int
    counts: tuple[int, ...]
    """For each of the task's losses, the number of terms that this batch adds to its mean."""

    @classmethod
    def pack(
        cls,
        input_ids: np.ndarray,
        token_type_ids: np.ndarray,
        lengths: np.ndarray,
        *,
        rows: np.ndarray | None,
        counts: tuple[int, ...],
        **targets: np.ndarray,
    ) -> "Batch":
        """`rows` lists, in ascending order, the tokens whose output the task reads; None is all of them."""
        bounds = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(bounds[-1]) - bounds[:-1].repeat(lengths)
        arrays = {"input_ids": input_ids, "position_ids": positions, "token_type_ids": token_type_ids}
        arrays |= {"token_bounds": bounds, **targets}
        most_rows = 0
        if rows is not None:
            arrays |= {"rows": rows, "row_bounds": np.searchsorted(rows, bounds)}
            most_rows = int(np.diff(arrays["row_bounds"]).max(initial=0))
        vectors = {name: torch.as_tensor(array, dtype=torch.int64) for name, array in arrays.items()}
        return cls(vectors, int(lengths.max(initial=0)), most_rows, counts)

    def __getitem__(self, name: str) -> Tensor:
        return self.vectors[name]

    @property
    def tokens(self) -> PackedTokens:
        sequences = Sequences(self["token_bounds"], self.longest)
        return PackedTokens(self["input_ids"], self["position_ids"], self["token_type_ids"], sequences)

    @property
    def rows(self) -> Rows | None:
        return Rows(self["rows"], Sequences(self["row_bounds"], self.most_rows)) if "rows" in self.vectors else None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(self, vectors={name: function(vector) for name, vector in self.vectors.items()})

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda vector: vector.to(device, non_blocking=True))

    def rounded_up(self) -> "Batch":
        """The same batch with slack, in one of a few sizes, as a CUDA graph needs."""

        def pad(name: str, vector: Tensor) -> Tensor:
            if name.endswith("_bounds") or name.startswith("sequence_"):
                return vector
            slack = _round_up(len(vector), bits=4 if name.endswith("_ids") else 3) - len(vector)
            return torch.nn.functional.pad(vector, (0, slack), value=IGNORED if name.endswith("_labels") else 0)

        vectors = {name: pad(name, vector) for name, vector in self.vectors.items()}
        longest, most_rows = (_round_up(max(size, 128), bits=1) for size in (self.longest, self.most_rows))
        return replace(self, vectors=vectors, longest=longest, most_rows=most_rows)


def _round_up(size: int, bits: int) -> int:
    """The next number that has at most `bits` significant bits."""
    unit = 1 << max(size.bit_length() - bits, 0)
    return -(-size // unit) * unit
