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
