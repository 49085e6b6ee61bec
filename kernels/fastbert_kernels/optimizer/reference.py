"""The optimizer's arithmetic in PyTorch: its own fused AdamW, and LAMB, which reads `factors` on the host."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastbert_kernels.launch import private
from fastbert_kernels.optimizer.shard import Factors, Hyper, Shard


def _slices(start: int, end: int, like: Tensor) -> Iterator[slice]:
    """Temporaries of this size stay in a CPU's cache, and are worth a launch on a GPU."""
    size = 1 << (17 if like.is_cpu else 24)
    return (slice(first, min(first + size, end)) for first in range(start, end, size))


def square_sum(grads: Sequence[Tensor]) -> Tensor:
    parts = (grad[span] for grad in grads for span in _slices(0, len(grad), grad))
    return torch.stack([part.float().square().sum() for part in parts]).sum()


def update(
    shard: Shard, state: Sequence[Tensor], grad: Tensor | None, factors: Tensor, hyper: Hyper,
    ratios: Tensor | None = None, norms: Tensor | None = None,
) -> None:  # fmt: skip
    """With `grad` the moments advance. With `norms` the update is measured, and otherwise it is applied."""
    if grad is not None and norms is None and private("fused AdamW"):
        _adamw(shard, state, grad, Factors(*factors.unbind()), hyper)
    else:
        _lamb(shard, state, grad, factors, hyper, ratios, norms)


def _adamw(shard: Shard, state: Sequence[Tensor], grad: Tensor, factors: Factors, hyper: Hyper) -> None:
    options = {"beta1": hyper.beta1, "beta2": hyper.beta2, "eps": hyper.eps, "amsgrad": False, "maximize": False}
    skip = 1 - factors.finite
    for start, end, decays in shard.runs:
        for span in _slices(start, end, grad):
            master, mean, variance = (tensor[span] for tensor in state)
            tensors = [[master], [grad[span].float() * factors.grad_factor], [mean], [variance], [], [factors.updates]]
            decay = hyper.weight_decay * decays
            private("fused AdamW")(*tensors, lr=factors.lr, weight_decay=decay, found_inf=skip, **options)
            shard.weights[span] = master


def _lamb(
    shard: Shard, state: Sequence[Tensor], grad: Tensor | None, factors: Tensor, hyper: Hyper,
    ratios: Tensor | None, norms: Tensor | None,
) -> None:  # fmt: skip
    finite, grad_factor, mean_correction, variance_correction, lr, _ = factors.tolist()
    trust = None if ratios is None else ratios.tolist()
    for piece in shard.pieces if finite else ():
        for span in _slices(piece.start, piece.end, factors):
            master, mean, variance = (tensor[span] for tensor in state)
            if grad is not None:
                clipped = grad[span].float() * grad_factor
                mean.lerp_(clipped, 1 - hyper.beta1)
                variance.lerp_(clipped.square_(), 1 - hyper.beta2)
            step = (mean * mean_correction).div_((variance * variance_correction).sqrt_().add_(hyper.eps))
            if piece.decays:
                step.add_(master, alpha=hyper.weight_decay)
            if norms is not None:
                norms[:, piece.tensor] += torch.stack([master.square().sum(), step.square().sum()])
            else:
                ratio = trust[piece.tensor] if trust and piece.decays else 1.0
                shard.weights[span] = master.sub_(step, alpha=lr * ratio)
