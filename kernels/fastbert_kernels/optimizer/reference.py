"""The optimizer's arithmetic in plain PyTorch. It reads `factors` on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastbert_kernels.optimizer.shard import Hyper, Shard

# Temporaries of this size stay in a CPU's cache.
SLICE = 1 << 17


def square_sum(grads: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.float().square().sum() for grad in grads for part in grad.split(SLICE)]).sum()


def update(
    shard: Shard, state: Sequence[Tensor], grad: Tensor | None, factors: Tensor, hyper: Hyper,
    ratios: Tensor | None = None, norms: Tensor | None = None,
) -> None:  # fmt: skip
    """With `grad` the moments advance. With `norms` the update is measured, and otherwise it is applied."""
    finite, grad_factor, mean_factor, variance_factor = factors.tolist()
    for piece in shard.pieces if finite else ():
        ratio = float(ratios[piece.tensor]) if ratios is not None and piece.decays else 1.0
        for start in range(piece.start, piece.end, SLICE):
            span = slice(start, min(start + SLICE, piece.end))
            master, mean, variance = (tensor[span] for tensor in state)
            if grad is not None:
                clipped = grad[span].float() * grad_factor
                mean.lerp_(clipped, 1 - hyper.beta1)
                variance.lerp_(clipped.square_(), 1 - hyper.beta2)
            step = (mean * mean_factor).div_((variance * variance_factor).sqrt_().add_(hyper.eps))
            if piece.decays:
                step.add_(master, alpha=hyper.weight_decay)
            if norms is not None:
                norms[:, piece.tensor] += torch.stack([master.square().sum(), step.square().sum()])
            else:
                shard.weights[span] = master.sub_(step, alpha=hyper.lr * ratio)
