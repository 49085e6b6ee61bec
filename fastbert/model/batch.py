"""Batches as the encoder takes them: every real token in one row, and no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbert_kernels.sequences import Rows, Sequences

IGNORED = -100
# A task knows which fields it has filled, so they are typed as if they were always there.
UNUSED: Any = None
Outputs = Sequence[tuple[np.ndarray, Tensor]]
"""For each batch, the numbers of its examples and what the model gave."""


class PackedTokens(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    token_type_ids: Tensor
    sequences: Sequences


@dataclass(frozen=True)
class Batch:
    """Packed examples, with all that the host must know of them worked out ahead.

    T tokens lie in S sequences, which make up E examples. The task reads R of the encoder's output rows, and has
    a label for L of those.
    """

    input_ids: Tensor  # [T]
    position_ids: Tensor  # [T], from 0 in each sequence
    token_type_ids: Tensor  # [T]
    cu_seqlens: Tensor  # [S + 1]
    max_seqlen: int
    counts: tuple[int, ...]
    """For each of the task's losses, the number of terms that this batch adds to its mean."""
    read_rows: Tensor = UNUSED  # [R], ascending, among the T; None is all of them
    cu_read_rows: Tensor = UNUSED  # [S + 1]
    max_read_rows: int = 0
    token_labels: Tensor = UNUSED  # [L]
    label_rows: Tensor = UNUSED  # [L], among the R; None is all of them
    targets: Tensor = UNUSED  # [E, ...]: int64 for classes and positions, fp32 for numbers
    cu_choices: Tensor = UNUSED  # [E + 1], where an example is several sequences

    @classmethod
    def pack(
        cls,
        input_ids: np.ndarray,
        token_type_ids: np.ndarray,
        lengths: np.ndarray,
        *,
        counts: tuple[int, ...],
        read_rows: np.ndarray | None = None,
        token_labels: np.ndarray | None = None,
        label_rows: np.ndarray | None = None,
        targets: np.ndarray | None = None,
        cu_choices: np.ndarray | None = None,
    ) -> "Batch":
        def tensor(array: np.ndarray | None) -> Any:
            if array is None:
                return None
            return torch.as_tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else torch.int64)

        cu_seqlens = np.concatenate([[0], lengths.cumsum()])
        cu_read_rows = None if read_rows is None else np.searchsorted(read_rows, cu_seqlens)
        return cls(
            input_ids=tensor(input_ids),
            position_ids=tensor(np.arange(cu_seqlens[-1]) - cu_seqlens[:-1].repeat(lengths)),
            token_type_ids=tensor(token_type_ids),
            cu_seqlens=tensor(cu_seqlens),
            max_seqlen=int(lengths.max(initial=0)),
            counts=counts,
            read_rows=tensor(read_rows),
            cu_read_rows=tensor(cu_read_rows),
            max_read_rows=0 if cu_read_rows is None else int(np.diff(cu_read_rows).max(initial=0)),
            token_labels=tensor(token_labels),
            label_rows=tensor(label_rows),
            targets=tensor(targets),
            cu_choices=tensor(cu_choices),
        )

    @property
    def tokens(self) -> PackedTokens:
        sequences = Sequences(self.cu_seqlens, self.max_seqlen)
        return PackedTokens(self.input_ids, self.position_ids, self.token_type_ids, sequences)

    @property
    def rows(self) -> Rows | None:
        if self.read_rows is None:
            return None
        return Rows(self.read_rows, Sequences(self.cu_read_rows, self.max_read_rows))

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        changes: dict[str, Any] = {name: function(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changes)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def pinned_for(self, device: torch.device) -> "Batch":
        """In memory that `device` can copy from while the host goes on."""
        if device.type != "cuda":
            return self
        # A new thread starts on GPU 0, where pinning would make a second CUDA context.
        with torch.cuda.device(device):
            return self.map(torch.Tensor.pin_memory)

    def rounded_up(self, sequences: bool = False) -> "Batch":
        """The same batch with padding rows and labels, in one of a few sizes, as a CUDA graph needs.

        With `sequences` it gains empty sequences and examples too, which only inference can take.
        """
        changes: dict[str, Any] = {
            "max_seqlen": _round_up(max(self.max_seqlen, 128), bits=1),
            "max_read_rows": _round_up(max(self.max_read_rows, 128), bits=1),
        }

        def pad(name: str, bits: int, fill: float = 0, least_slack: int = 0) -> None:
            if (tensor := getattr(self, name)) is not None:
                slack = _round_up(len(tensor) + least_slack, bits) - len(tensor)
                changes[name] = torch.cat([tensor, tensor.new_full((slack, *tensor.shape[1:]), fill)])

        def pad_cumulative(name: str) -> None:
            if (cumulative := getattr(self, name)) is not None:
                slack = _round_up(len(cumulative) - 1, bits=2) - len(cumulative) + 1
                changes[name] = torch.cat([cumulative, cumulative[-1:].expand(slack)])

        # An empty sequence's first row is the one after the last real row, so there must be one.
        for name in ("input_ids", "position_ids", "token_type_ids"):
            pad(name, bits=4, least_slack=sequences)
        pad("read_rows", bits=3, least_slack=sequences)
        pad("token_labels", bits=3, fill=IGNORED, least_slack=sequences)
        pad("label_rows", bits=3, least_slack=sequences)
        if sequences:
            pad("targets", bits=2, fill=IGNORED)
            for name in ("cu_seqlens", "cu_read_rows", "cu_choices"):
                pad_cumulative(name)
        return replace(self, **changes)


def _round_up(size: int, bits: int) -> int:
    """The next number that has at most `bits` significant bits."""
    unit = 1 << max(size.bit_length() - bits, 0)
    return -(-size // unit) * unit
