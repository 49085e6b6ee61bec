"""Where each sequence lies among packed rows."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fastbert_kernels.backend import readable_on_host


class Sequences(NamedTuple):
    cu_seqlens: Tensor
    """[sequences + 1] cumulative lengths from 0. Rows after the last sequence are slack."""
    max_seqlen: int
    """At least the longest length."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.cu_seqlens.shape[0] - 1

    def lengths(self) -> list[int]:
        """On the host, so this waits for a GPU."""
        return [end - start for start, end in pairwise(self.cu_seqlens.tolist())]

    def check(self, rows: Tensor) -> None:
        """On a GPU the values go unread, and the kernels answer too low a `max_seqlen` with NaN."""
        cu_seqlens = self.cu_seqlens
        if cu_seqlens.ndim != 1 or self.count < 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise ValueError("cu_seqlens must be a vector of int32 or int64 that starts with 0")
        if cu_seqlens.device != rows.device:
            raise ValueError(f"cu_seqlens is on {cu_seqlens.device} and the tokens are on {rows.device}")
        if readable_on_host(cu_seqlens):
            lengths = self.lengths() or [0]
            if cu_seqlens.tolist()[0] != 0 or sum(lengths) > rows.shape[0] or min(lengths) < 0:
                raise ValueError(f"cu_seqlens must rise from 0 to at most the {len(rows)} tokens given")
            if max(lengths) > self.max_seqlen:
                raise ValueError(f"max_seqlen is {self.max_seqlen}, but a sequence has {max(lengths)} tokens")


class Rows(NamedTuple):
    """Some of the packed rows, in order, and how many of them each sequence has."""

    indices: Tensor
    sequences: Sequences


def sequences_from(cu_seqlens: Tensor, max_seqlen: int | Tensor, rows: Tensor) -> Sequences:
    """A caller's arguments, checked."""
    sequences = Sequences(cu_seqlens, int(max_seqlen) if isinstance(max_seqlen, Tensor) else max_seqlen)
    sequences.check(rows)
    return sequences


class AttentionLayout(NamedTuple):
    """Which of a layer's rows attend to which. Each sequence of `queries` sees its own sequence of `keys`."""

    queries: Sequences
    keys: Sequences
    query_rows: Tensor | None = None
    """The only rows whose output is wanted, or None for all."""
    key_rows: Tensor | None = None
    """The only rows that are attended to, or None for all."""

    @classmethod
    def of(cls, sequences: Sequences, queries: Rows | None = None, keys: Rows | None = None) -> "AttentionLayout":
        (query_rows, asking), (key_rows, answering) = queries or (None, sequences), keys or (None, sequences)
        return cls(asking, answering, query_rows, key_rows)

    def take_queries(self, x: Tensor) -> Tensor:
        return x if self.query_rows is None else x.index_select(0, self.query_rows)

    def select(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows that queries come from, and those that keys and values come from if they are not the same."""
        if self.query_rows is None and self.key_rows is None:
            return x, None
        return self.take_queries(x), x if self.key_rows is None else x.index_select(0, self.key_rows)

    def unselect(self, grad_queries: Tensor, grad_keys: Tensor | None, rows: int) -> Tensor:
        """The gradient of all rows, from those of the two results of `select`, which it may overwrite."""
        if grad_keys is None:
            return grad_queries
        grad = grad_keys.to(grad_queries.dtype)
        if self.key_rows is not None:
            total = grad_queries if self.query_rows is None else grad.new_zeros((rows, grad.shape[1]))
            grad = total.index_add_(0, self.key_rows, grad)
        return grad if self.query_rows is None else grad.index_add_(0, self.query_rows, grad_queries)
