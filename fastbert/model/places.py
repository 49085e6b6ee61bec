"""Moves between a padded batch, [batch, length, ...], and packed rows."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastbert.model.packing import Rows
from fastbert_kernels import Sequences


class Places:
    """Some positions of a padded batch, in reading order. The host knows them, so nothing here waits for a GPU."""

    def __init__(self, chosen: np.ndarray, device: torch.device) -> None:
        self.chosen, self.device = chosen, device
        self.numbers = np.flatnonzero(chosen)
        self.everywhere = len(self.numbers) == chosen.size

    def __len__(self) -> int:
        return len(self.numbers)

    def __or__(self, other: "Places") -> "Places":
        both = Places(self.chosen | other.chosen, self.device)
        return self if len(both) == len(self) else both

    def _send(self, array: np.ndarray) -> Tensor:
        vector = torch.from_numpy(array)
        return (vector.pin_memory() if self.device.type == "cuda" else vector).to(self.device, non_blocking=True)

    @cached_property
    def indices(self) -> Tensor:
        return self._send(self.numbers)

    @cached_property
    def sequences(self) -> Sequences:
        lengths = self.chosen.sum(1)
        return Sequences(self._send(np.concatenate([[0], lengths.cumsum()])), int(lengths.max(initial=0)))

    def positions(self) -> Tensor:
        return self._send(self.numbers % self.chosen.shape[1])

    def among(self, outer: "Places") -> Rows | None:
        """Which of the rows of `outer`, which holds all these places, they are. None is all of them."""
        return None if len(self) == len(outer) else Rows(self._indices_among(outer), self.sequences)

    def _indices_among(self, outer: "Places") -> Tensor:
        return self._send(np.flatnonzero(self.chosen[outer.chosen]))

    def take(self, rows: Tensor, outer: "Places") -> Tensor:
        """The rows of these places, out of those of `outer`."""
        return rows if len(self) == len(outer) else rows.index_select(0, self._indices_among(outer))

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.everywhere else rows.index_select(0, self.indices)

    def pad(self, rows: Tensor, fill: float = 0.0) -> Tensor:
        if not self.everywhere:
            rows = rows.new_full((self.chosen.size, *rows.shape[1:]), fill).index_copy_(0, self.indices, rows)
        return rows.unflatten(0, self.chosen.shape)


def find_places(shape: torch.Size, device: torch.device, *masks: Tensor | bool) -> list[Places]:
    """The nonzero places of each mask, where a bool stands for the whole batch. This waits for a GPU at most once."""
    remote = [mask.bool() for mask in masks if isinstance(mask, Tensor) and not mask.is_cpu]
    fetched = iter(torch.stack(remote).cpu() if remote else ())

    def on_host(mask: Tensor | bool) -> np.ndarray:
        if isinstance(mask, bool):
            return np.full(shape, mask)
        return (mask.bool() if mask.is_cpu else next(fetched)).numpy()

    return [Places(on_host(mask), device) for mask in masks]
