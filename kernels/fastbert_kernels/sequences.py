"""Where each sequence lies among packed rows."""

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

    def check(self, rows: Tensor) -> None:
        """On a GPU the values go unread, and the kernels answer too low a `max_seqlen` with NaN."""
        bounds = self.cu_seqlens
        if bounds.ndim != 1 or self.count < 0 or bounds.dtype not in (torch.int32, torch.int64):
            raise ValueError("cu_seqlens must be a vector of int32 or int64 that starts with 0")
        if bounds.device != rows.device:
            raise ValueError(f"cu_seqlens is on {bounds.device} and the tokens are on {rows.device}")
        if readable_on_host(bounds):
            lengths = bounds.diff()
            if bounds[0] != 0 or bounds[-1] > len(rows) or (lengths < 0).any():
                raise ValueError(f"cu_seqlens must rise from 0 to at most the {len(rows)} tokens given")
            if (lengths > self.max_seqlen).any():
                raise ValueError(f"max_seqlen is {self.max_seqlen}, but a sequence has {int(lengths.max())} tokens")
