"""Where weights and gradients lie when one process has them all. zero.py spreads them over ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastbert.model.batch import Batch
from fastbert.train.flat import FlatModel
from fastbert.train.plan import Plan
from fastbert.train.ranks import Ranks

BatchFunction = Callable[[Any, Batch], Tensor]


class Unpartitioned:
    """Backward writes into one flat buffer for each unit. With several passes it adds to them, in fp32."""

    sharded = False
    """Whether a rank has the optimizer's state for only a slice of each unit."""

    def __init__(self, model: FlatModel, ranks: Ranks, plan: Plan) -> None:
        self.model, self.units, self.ranks, self.plan = model.to(ranks.device, plan.dtype), model.units, ranks, plan
        self.groups = [[unit] for unit in self.units]
        """The units that lie end to end in each tensor of `masters`, `weights` and `gradients`."""
        self.buffers: list[Tensor] = []
        self.start()

    def start(self) -> None:
        # In one group the optimizer takes two launches. Offloaded state must visit the device a unit at a time.
        self.groups = self.groups if self.plan.offload else [self.units]
        self.group_weights = [torch.cat([unit.flat.detach() for unit in group]) for group in self.groups]
        for unit, weights in zip(self.units, self._by_unit(self.group_weights), strict=True):
            unit.flat.data = weights
        self.sums = self.new_buffers()

    def _by_unit(self, tensors: list[Tensor]) -> list[Tensor]:
        sizes = ([unit.size for unit in group] for group in self.groups)
        return [part for tensor in tensors for part in tensor.split(next(sizes))]

    def new_buffers(self) -> list[Tensor]:
        """Gives each unit its own, and returns them by group."""
        dtype = torch.float32 if self.plan.passes > 1 or self.ranks.count > 1 else self.plan.dtype
        sizes = [sum(unit.size for unit in group) for group in self.groups]
        self.all_gradients = torch.zeros(sum(sizes), dtype=dtype, device=self.ranks.device)
        wholes = list(self.all_gradients.split(sizes))
        self.use_buffers(self._by_unit(wholes), accumulate=self.plan.passes > 1)
        return wholes

    def use_buffers(self, buffers: list[Tensor], accumulate: bool) -> None:
        self.buffers = buffers
        for number, (unit, buffer) in enumerate(zip(self.units, buffers, strict=True)):
            unit.write_gradients_to(buffer, accumulate, partial(self.on_written, number))

    def masters(self) -> list[Tensor]:
        return [weights.to(torch.float32, copy=True) for weights in self.weights()]

    def weights(self) -> list[Tensor]:
        return self.group_weights

    def begin_step(self) -> None:
        if self.plan.passes > 1:
            self.all_gradients.zero_()

    def forward(self, function: BatchFunction, batch: Batch) -> Tensor:
        return self.model(function, batch)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def on_written(self, number: int) -> None:
        """Backward has finished with a unit."""

    def end_step(self, update: Callable[[], None]) -> None:
        update()

    def gradients(self) -> list[Tensor]:
        """For `masters`, summed over passes and ranks."""
        return self.sums

    def publish_weights(self) -> None:
        """Let every rank see the slices that each has just written."""

    def close(self) -> None:
        pass
