"""Moves between a padded batch, [batch, length, ...], and packed rows."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastbert.model.batch import Rows
from fastbert_kernels import Sequences


class Places:
    """Some positions of a padded batch. The host knows them, so nothing here waits for a GPU.

    `chosen` is [batch, length], and its rows are the batch's sequences in `order`, which is how they are packed.
    """

    def __init__(self, chosen: np.ndarray, order: np.ndarray, device: torch.device) -> None:
        self.chosen, self.order, self.device = chosen, order, device
        self.count, self.in_order = int(np.count_nonzero(chosen)), order.tolist() == list(range(len(order)))
        self.everywhere = self.in_order and self.count == chosen.size

    def __len__(self) -> int:
        return self.count

    def __or__(self, other: "Places") -> "Places":
        if self.everywhere or not other.count or not (other.chosen > self.chosen).any():
            return self
        return Places(self.chosen | other.chosen, self.order, self.device) if self.count else other

    def all(self) -> "Places":
        """Every position of the batch."""
        return self if self.everywhere else Places(np.ones(self.chosen.shape, bool), self.order, self.device)

    @cached_property
    def first_column(self) -> "Places":
        chosen = np.zeros(self.chosen.shape, bool)
        chosen[:, 0] = True
        return Places(chosen, self.order, self.device)

    def in_batch_order(self, rows: Tensor) -> Tensor:
        """`rows` has one for each sequence."""
        return rows if self.in_order else rows.index_select(0, self._send(self.order.argsort()))

    def _send(self, array: np.ndarray) -> Tensor:
        vector = torch.from_numpy(array)
        return (vector.pin_memory() if self.device.type == "cuda" else vector).to(self.device, non_blocking=True)

    @cached_property
    def indices(self) -> Tensor:
        length = self.chosen.shape[1]
        return self._send((self.order[:, None] * length + np.arange(length))[self.chosen])

    @cached_property
    def sequences(self) -> Sequences:
        if self.count == self.chosen.size:
            length = self.chosen.shape[1]
            return Sequences(torch.arange(0, self.count + 1, length, device=self.device), length)
        lengths = self.chosen.sum(1)
        return Sequences(self._send(np.concatenate([[0], lengths.cumsum()])), int(lengths.max(initial=0)))

    def positions(self) -> Tensor:
        if self.count == self.chosen.size:
            positions = torch.arange(self.count, device=self.device)
            return positions if len(self.chosen) == 1 else positions % self.chosen.shape[1]
        return self._send(self.chosen.nonzero()[1].copy())

    def among(self, outer: "Places") -> Rows | None:
        """Which of the rows of `outer`, which holds all these places, they are. None is all of them."""
        return None if len(self) == len(outer) else Rows(self._indices_among(outer), self.sequences)

    def _indices_among(self, outer: "Places") -> Tensor:
        return self._send(self.chosen[outer.chosen].nonzero()[0])

    def take(self, rows: Tensor, outer: "Places") -> Tensor:
        """The rows of these places, out of those of `outer`."""
        return rows if len(self) == len(outer) else rows.index_select(0, self._indices_among(outer))

    def put(self, rows: Tensor, outer_rows: Tensor, outer: "Places") -> Tensor:
        """The rows of `outer`, with `rows` at these places."""
        return rows if len(self) == len(outer) else outer_rows.index_copy(0, self._indices_among(outer), rows)

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.everywhere else rows.index_select(0, self.indices)

    def pad(self, rows: Tensor, fill: float = 0.0) -> Tensor:
        if not self.everywhere:
            rows = rows.new_full((self.chosen.size, *rows.shape[1:]), fill).index_copy_(0, self.indices, rows)
        return rows.view(*self.chosen.shape, *rows.shape[1:])


def find_places(tokens: Tensor, *masks: Tensor | bool, longest_first: bool) -> list[Places]:
    """The nonzero places of each mask, where a bool stands for the whole batch. This waits for a GPU at most once.

    `longest_first` orders sequences by the first mask: PyTorch then attends to equal ones in one call.
    """
    remote = [mask.bool() for mask in masks if isinstance(mask, Tensor) and not mask.is_cpu]
    fetched = iter(torch.stack(remote).cpu() if len(remote) > 1 else [mask.cpu() for mask in remote])

    def on_host(mask: Tensor | bool) -> np.ndarray:
        if isinstance(mask, bool):
            return np.full(tuple(tokens.shape[:2]), mask)
        return (mask.bool() if mask.is_cpu else next(fetched)).numpy()

    arrays = [on_host(mask) for mask in masks]
    order = (-arrays[0].sum(1)).argsort(kind="stable") if longest_first else np.arange(len(tokens))
    return [Places(array[order] if longest_first else array, order, tokens.device) for array in arrays]
