"""One rank's slice of a flat run of parameters, with its optimizer state."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

# Pieces start and end on multiples of this many values, so that every access is 16 bytes wide.
ALIGNMENT = 8
CHUNK = 2048


class Piece(NamedTuple):
    """The part of one tensor that lies in a shard."""

    start: int
    end: int
    tensor: int
    """The tensor's number, the same on every rank."""
    decays: bool
    """False for biases and norms, which get no weight decay and no trust ratio."""


class Factors(NamedTuple):
    """What a step works out on the device. It reaches the kernel as an fp32 vector, in this order."""

    finite: Tensor
    grad_factor: Tensor
    """Unscales and clips the gradient."""
    mean_correction: Tensor
    variance_correction: Tensor
    lr: Tensor
    updates: Tensor
    """This one included."""


class Hyper(NamedTuple):
    lr: float | Tensor
    """A scalar on the device can change between the replays of a CUDA graph."""
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


@dataclass
class Shard:
    master: Tensor
    mean: Tensor
    variance: Tensor
    """All three are fp32. They may live in host memory, and then visit the device one shard at a time."""
    weights: Tensor
    """What the model computes with, in its own precision."""
    pieces: list[Piece]

    @cached_property
    def runs(self) -> list[tuple[int, int, bool]]:
        """The start and end of each run of neighbouring pieces that all decay, or all do not."""
        runs = [list(run) for _, run in groupby(self.pieces, lambda piece: piece.decays)]
        return [(run[0].start, run[-1].end, run[0].decays) for run in runs]

    @cached_property
    def chunks(self) -> Tensor:
        """A row for each program: start and end in units of ALIGNMENT, tensor, decays."""
        rows = [
            (start // ALIGNMENT, min(start + CHUNK, piece.end) // ALIGNMENT, piece.tensor, piece.decays)
            for piece in self.pieces
            for start in range(piece.start, piece.end, CHUNK)
        ]
        return torch.tensor(rows, dtype=torch.int32).view(-1, 4).to(self.weights.device)

    @cached_property
    def piece_chunks(self) -> Tensor:
        """For each piece: its tensor, its first row of `chunks`, and the row after its last."""
        rows, first = [], 0
        for piece in self.pieces:
            rows.append((piece.tensor, first, first := first + len(range(piece.start, piece.end, CHUNK))))
        return torch.tensor(rows, dtype=torch.int64).view(-1, 3).to(self.weights.device)
