"""One optimizer step over a rank's shards: norm, clip, skip, update and the write of the model's weights.

Nothing here waits for the device. The decision to skip reaches the kernel among its `Factors`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels.backend import use_triton
from fastbert_kernels.optimizer import launch, reference
from fastbert_kernels.optimizer.shard import Factors, Hyper, Shard


def gradient_norm(
    grads: Sequence[Tensor], max_norm: float, loss_scale: Tensor | float, sum_over_ranks: Callable[[Tensor], object]
) -> tuple[Tensor, Tensor]:
    """The unscaled gradient's norm, and the factor that unscales and clips the gradient."""
    square_sum = (launch if use_triton(grads[0]) else reference).square_sum(grads)
    sum_over_ranks(square_sum)
    norm = (square_sum.sqrt() / loss_scale).float()
    clip = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else torch.ones_like(norm)
    return norm, clip / loss_scale


@torch.no_grad()
def optimizer_step(
    shards: Sequence[Shard],
    grads: Sequence[Tensor],
    updates: Tensor,
    hyper: Hyper,
    *,
    max_norm: float = 0.0,
    loss_scale: Tensor | float = 1.0,
    lamb_tensors: int = 0,
    sum_over_ranks: Callable[[Tensor], object] = lambda total: None,
) -> Tensor:
    """Apply AdamW, or LAMB if given the number of tensors, and return the gradient's norm before clipping.

    `updates`, a float64 scalar, counts the steps taken. If the norm is not finite, nothing changes.
    """
    backend = launch if use_triton(shards[0].weights) else reference
    norm, grad_factor = gradient_norm(grads, max_norm, loss_scale, sum_over_ranks)
    finite = norm.isfinite()
    updates += finite
    first, second = (_bias_correction(beta, updates) for beta in (hyper.beta1, hyper.beta2))
    lr = hyper.lr if isinstance(hyper.lr, Tensor) else updates.new_full((), hyper.lr)
    # Stacking is one launch only if the types agree.
    factors = torch.stack([x.double() for x in Factors(finite, grad_factor, first, second, lr, updates)]).float()

    norms = norm.new_zeros((2, lamb_tensors)) if lamb_tensors else None
    for shard, grad in zip(shards, grads, strict=True):
        _on_device(backend.update, shard, grad, factors, hyper, None, norms)
    if norms is not None:
        sum_over_ranks(norms)
        ratios = torch.where((norms > 0).all(0), (norms[0] / norms[1]).sqrt(), 1.0)
        for shard in shards:
            _on_device(backend.update, shard, None, factors, hyper, ratios)
    return norm


def _bias_correction(beta: float, updates: Tensor) -> Tensor:
    """1 / (1 - beta^updates)."""
    return (updates * math.log(beta)).expm1_().reciprocal_().neg_() if beta else torch.ones_like(updates)


def _on_device(update: Callable[..., None], shard: Shard, *arguments: Any) -> None:
    owners = (shard.master, shard.mean, shard.variance)
    if shard.master.device == shard.weights.device:
        return update(shard, owners, *arguments)
    state = [owner.to(shard.weights.device, non_blocking=True) for owner in owners]
    update(shard, state, *arguments)
    for owner, copy in zip(owners, state, strict=True):
        owner.copy_(copy, non_blocking=True)
