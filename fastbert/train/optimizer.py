"""The optimizer's state on this rank: its step, and its exchange with whole tensors under transformers' names."""

from collections.abc import Mapping
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from fastbert.train.apex import ApexStep
from fastbert.train.flat import FlatWeights, Slot
from fastbert.train.partition import Unpartitioned
from fastbert.train.settings import EngineSettings
from fastbert_kernels.backend import backend_for
from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import Hyper, Piece, Shard

FIRST_LOSS_SCALE = 2.0**16
MOST_LOSS_SCALE = 2.0**24
LOSS_SCALE_WINDOW = 1000


def _slots_of(group: list[FlatWeights]) -> list[Slot]:
    starts = accumulate((unit.size for unit in group), initial=0)
    return [
        slot._replace(start=start + slot.start, end=start + slot.end)
        for unit, start in zip(group, starts, strict=False)
        for slot in unit.slots
    ]


class Optimizer:
    def __init__(self, partition: Unpartitioned, settings: EngineSettings) -> None:
        self.units, self.partition, self.settings, self.ranks = partition.units, partition, settings, partition.ranks
        self.layouts = [_slots_of(group) for group in partition.groups]
        self.shards: list[Shard] = []
        self.tensors = 0
        for slots, master, weights in zip(self.layouts, partition.masters(), partition.weights(), strict=True):
            # Through `.data`, so that DeepSpeed's own hold on the master weights moves with them.
            master.data = self._home(master.detach())
            moments = [self._home(torch.zeros_like(master.data)) for _ in range(2)]
            self.shards.append(Shard(master.data, moments[0], moments[1], weights, self._pieces(slots, len(weights))))
            self.tensors += len(slots)
        self.scales_loss = self.shards[0].weights.dtype == torch.float16
        # They stay on the device: reading one would make the host wait for the step.
        self.counters = {
            name: torch.zeros((), dtype=torch.float64, device=self.ranks.device)
            for name in ("updates", "clean_steps", "skipped_in_a_row", "loss_scale")
        }
        self.counters["loss_scale"] += FIRST_LOSS_SCALE if self.scales_loss else 1
        self.fused_step = ApexStep(self.shards, settings, self.spread) if settings.apex else optimizer_step

    @property
    def spread(self) -> bool:
        return self.partition.sharded and self.ranks.count > 1

    @property
    def capturable(self) -> bool:
        """Whether a step is nothing but launches on this device, as a CUDA graph needs."""
        reads_on_host = self.settings.optimizer == "lamb" and backend_for(self.ranks.device) == "torch"
        return not (reads_on_host or self.settings.apex or self.settings.offload or self.ranks.count > 1)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.counters["loss_scale"].float() if self.scales_loss else loss

    def state(self) -> list[Tensor]:
        """All that a step changes."""
        shards = [tensor for s in self.shards for tensor in (s.master, s.mean, s.variance, s.weights)]
        return [*shards, *self.counters.values()]

    def _home(self, state: Tensor) -> Tensor:
        return state.cpu().pin_memory() if self.settings.offload and self.ranks.device.type == "cuda" else state

    def _pieces(self, slots: list[Slot], size: int) -> list[Piece]:
        first = self.ranks.rank * size if self.spread else 0
        pieces = [
            Piece(max(slot.start - first, 0), min(slot.end - first, size), number, decays=len(slot.shape) > 1)
            for number, slot in enumerate(slots, start=self.tensors)
        ]
        return [piece for piece in pieces if piece.start < piece.end]

    def step(self, lr: Tensor) -> Tensor:
        """Returns the gradient's norm. If that is not finite, no weight or moment has changed on any rank."""
        settings, counters = self.settings, self.counters
        norm = self.fused_step(
            self.shards,
            self.partition.gradients(),
            counters["updates"],
            Hyper(lr, settings.beta1, settings.beta2, settings.eps, settings.weight_decay),
            max_norm=settings.max_grad_norm,
            loss_scale=counters["loss_scale"],
            lamb_tensors=self.tensors if settings.optimizer == "lamb" else 0,
            sum_over_ranks=self.ranks.sum if self.spread else lambda total: None,
        )
        self.partition.publish_weights()
        finite = norm.isfinite()
        counters["skipped_in_a_row"].add_(1).mul_(~finite)
        if self.scales_loss:
            clean = counters["clean_steps"].add_(1).mul_(finite)
            change = torch.where(finite, 1.0 + (clean % LOSS_SCALE_WINDOW == 0), 0.5)
            counters["loss_scale"].mul_(change).clamp_(1, MOST_LOSS_SCALE)
        return norm

    def collect(self, kind: str) -> dict[str, Tensor]:
        """Whole `master`, `mean` or `variance` tensors in the leader's host memory. Every rank must call it."""
        tensors: dict[str, Tensor] = {}
        for slots, shard in zip(self.layouts, self.shards, strict=True):
            flat = getattr(shard, kind).to(self.ranks.device)
            if self.spread:
                mine, flat = flat, flat.new_empty(len(flat) * self.ranks.count)
                dist.all_gather(list(flat.chunk(self.ranks.count)), mine)
            if self.ranks.leader:
                tensors |= {slot.name: slot.view(flat).to("cpu", copy=True) for slot in slots}
        return tensors

    def distribute(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `collect`, for any number of ranks. Only the leader's `tensors` are read."""
        for group, shard in zip(self.partition.groups, self.shards, strict=True):
            flat = torch.cat([unit.flatten(tensors) if self.ranks.leader else torch.empty(unit.size) for unit in group])
            if self.ranks.count > 1:
                dist.broadcast(flat := flat.to(self.ranks.device), 0)
            mine = flat.chunk(self.ranks.count)[self.ranks.rank] if self.spread else flat
            getattr(shard, kind).copy_(mine)
            if kind == "master":
                shard.weights.copy_(mine)
        if kind == "master":
            self.partition.publish_weights()

    def restore_counters(self, saved: Mapping[str, float]) -> None:
        """A loss scale carries over only from fp16 to fp16."""
        scaled = self.scales_loss and saved["loss_scale"] > 1
        for name in self.counters if scaled else ("updates", "skipped_in_a_row"):
            self.counters[name].fill_(saved[name])
