"""NVIDIA apex's FusedAdam and FusedLAMB, standing in for the fused Triton step on the same state."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbert.errors import InputError, require
from fastbert.train.settings import EngineSettings
from fastbert_kernels.optimizer.op import gradient_norm
from fastbert_kernels.optimizer.shard import Hyper, Shard


def optimizer_class(settings: EngineSettings, sharded: bool) -> Any:
    require(
        settings.optimizer != "lamb" or not sharded,
        "apex's LAMB takes a shard for a whole tensor, which is wrong: use --zero 0 or drop --apex",
    )
    try:
        # Without its CUDA extension apex imports, and fails only at the first step.
        import amp_C  # noqa: F401
        from apex.optimizers import FusedAdam, FusedLAMB
    except ImportError as error:
        raise InputError(f"--apex needs NVIDIA's apex with its CUDA extensions ({error})") from error
    return FusedLAMB if settings.optimizer == "lamb" else FusedAdam


class ApexStep:
    """Has the signature of `optimizer_step`. It waits for the device, to learn whether to skip."""

    def __init__(self, shards: Sequence[Shard], settings: EngineSettings, sharded: bool) -> None:
        self.views = [[shard.master[piece.start : piece.end] for piece in shard.pieces] for shard in shards]
        groups: dict[bool, list[Tensor]] = {True: [], False: []}
        state = {}
        for shard, views in zip(shards, self.views, strict=True):
            for (start, end, _, decays), view in zip(shard.pieces, views, strict=True):
                groups[decays].append(view)
                state[view] = {"exp_avg": shard.mean[start:end], "exp_avg_sq": shard.variance[start:end]}
        # apex gives a trust ratio only to groups with weight decay, and would clip a second time.
        lamb = settings.optimizer == "lamb"
        require(not lamb or settings.weight_decay > 0, "apex's LAMB has no trust ratio at --weight_decay 0")
        self.optimizer = optimizer_class(settings, sharded)(
            [{"params": views, "weight_decay": settings.weight_decay * d} for d, views in groups.items() if views],
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            **({"max_grad_norm": math.inf} if lamb else {}),
        )
        self.optimizer.state.update(state)

    @torch.no_grad()
    def __call__(
        self, shards: Sequence[Shard], grads: Sequence[Tensor], updates: Tensor, hyper: Hyper, *, max_norm: float,
        loss_scale: Tensor, lamb_tensors: int, sum_over_ranks: Callable[[Tensor], object],
    ) -> Tensor:  # fmt: skip
        norm, factor = gradient_norm(grads, max_norm, loss_scale, sum_over_ranks)
        if not norm.isfinite():
            return norm
        for shard, views, grad in zip(shards, self.views, grads, strict=True):
            clipped = grad.float() * factor
            for piece, view in zip(shard.pieces, views, strict=True):
                view.grad = clipped[piece.start : piece.end]
        for group in self.optimizer.param_groups:
            group.update(lr=float(hyper.lr), step=int(updates))
        self.optimizer.step()
        self.optimizer.zero_grad()
        updates += 1
        for shard in shards:
            shard.weights.copy_(shard.master)
        return norm
