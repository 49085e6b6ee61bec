"""Moves between a padded batch, [batch, length, ...], and packed rows."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fastbert_kernels.sequences import Rows, Sequences

Vector = Literal["indices", "cu_seqlens", "positions", "batch_order"]


class TokenSelection:
    """Some positions of a padded batch. The host knows them, so nothing here waits for a GPU.

    `chosen` is [batch, length]. Its rows are the batch's sequences as they are packed: in `order`, if there is one.
    """

    def __init__(self, chosen: np.ndarray, order: np.ndarray | None, device: torch.device) -> None:
        self.chosen, self.order, self.device = chosen, order, device
        self.count = int(np.count_nonzero(chosen))
        self.everywhere = order is None and self.count == chosen.size
        self._sent: dict[Vector | TokenSelection, Tensor] = {}
        self._longest = 0

    def __len__(self) -> int:
        return self.count

    def __or__(self, other: "TokenSelection") -> "TokenSelection":
        if self.everywhere or not other.count or not np.count_nonzero(other.chosen > self.chosen):
            return self
        return TokenSelection(self.chosen | other.chosen, self.order, self.device) if self.count else other

    def all(self) -> "TokenSelection":
        """Every position of the batch."""
        return self if self.everywhere else TokenSelection(np.ones(self.chosen.shape, bool), self.order, self.device)

    def first_column(self) -> "TokenSelection":
        chosen = np.zeros(self.chosen.shape, bool)
        chosen[:, 0] = True
        return TokenSelection(chosen, self.order, self.device)

    def _on_host(self, name: "Vector | TokenSelection") -> np.ndarray | None:
        """That vector, or where these places lie among other ones. None is indices that would change nothing."""
        chosen, order = self.chosen, self.order
        if isinstance(name, TokenSelection):
            return None if self.count == name.count else chosen[name.chosen].nonzero()[0]
        if name == "cu_seqlens":
            lengths, cu_seqlens = np.add.reduce(chosen, 1), np.zeros(len(chosen) + 1, np.int64)
            self._longest = max(lengths.tolist(), default=0)
            np.add.accumulate(lengths, out=cu_seqlens[1:])
            return cu_seqlens
        if name == "positions":
            return chosen.nonzero()[1]
        if order is None:
            return None if name == "batch_order" or self.everywhere else chosen.ravel().nonzero()[0]
        if name == "batch_order":
            return order.argsort()
        sequences, positions = chosen.nonzero()
        return order[sequences] * chosen.shape[1] + positions

    def vector(self, name: "Vector | TokenSelection") -> Tensor:
        if name not in self._sent:
            send([(self, name)])
        return self._sent[name]

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.vector("cu_seqlens"), self._longest)

    def among(self, outer: "TokenSelection") -> Rows | None:
        """Which of the rows of `outer`, which holds all these places, they are. None is all of them."""
        return None if self.count == outer.count else Rows(self.vector(outer), self.sequences)

    def take(self, rows: Tensor, outer: "TokenSelection") -> Tensor:
        """The rows of these places, out of those of `outer`."""
        return rows if self.count == outer.count else rows.index_select(0, self.vector(outer))

    def put(self, rows: Tensor, outer_rows: Tensor, outer: "TokenSelection") -> Tensor:
        """The rows of `outer`, with `rows` at these places."""
        return rows if self.count == outer.count else outer_rows.index_copy(0, self.vector(outer), rows)

    def in_batch_order(self, rows: Tensor) -> Tensor:
        """`rows` has one for each sequence."""
        return rows if self.order is None else rows.index_select(0, self.vector("batch_order"))

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.everywhere else rows.index_select(0, self.vector("indices"))

    def pad(self, rows: Tensor, fill: float = 0.0) -> Tensor:
        if not self.everywhere:
            rows = rows.new_full((self.chosen.size, *rows.shape[1:]), fill).index_copy_(0, self.vector("indices"), rows)
        return rows.view(*self.chosen.shape, *rows.shape[1:])


def send(wanted: Iterable[tuple[TokenSelection, Vector | TokenSelection]]) -> None:
    """Put these vectors on the device in one copy, as each copy costs the host more than a launch does."""
    found = {key: key[0]._on_host(key[1]) for key in dict.fromkeys(wanted)}
    arrays = {key: array for key, array in found.items() if array is not None}
    if not arrays:
        return
    # A gap keeps each vector aligned to 16 bytes: Triton would compile its kernels again for one that is not.
    sizes = [size for array in arrays.values() for size in (len(array), len(array) % 2)]
    device = next(iter(arrays))[0].device
    joined = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    np.concatenate([part for array in arrays.values() for part in (array, array[: len(array) % 2])], out=joined.numpy())
    vectors = joined.to(device, non_blocking=True).split_with_sizes(sizes)[::2]
    for (places, name), vector in zip(arrays, vectors, strict=True):
        places._sent[name] = vector


def select_tokens(tokens: Tensor, *masks: Tensor | bool, longest_first: bool) -> list[TokenSelection]:
    """The nonzero places of each mask, where a bool stands for the whole batch. This waits for a GPU at most once.

    `longest_first` orders sequences by the first mask: PyTorch then attends to equal ones in one call.
    """
    remote = [mask.bool() for mask in masks if isinstance(mask, Tensor) and not mask.is_cpu]
    fetched = iter(torch.stack(remote).cpu().unbind() if len(remote) > 1 else [mask.cpu() for mask in remote])

    def on_host(mask: Tensor | bool) -> np.ndarray:
        if isinstance(mask, bool):
            return (np.ones if mask else np.zeros)(tuple(tokens.shape[:2]), bool)
        return (mask if mask.is_cpu else next(fetched)).bool().numpy()

    arrays, order = [on_host(mask) for mask in masks], None
    if longest_first and (np.diff(lengths := arrays[0].sum(1)) > 0).any():
        order = (-lengths).argsort(kind="stable")
        arrays = [array[order] for array in arrays]
    return [TokenSelection(array, order, tokens.device) for array in arrays]
