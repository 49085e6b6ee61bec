"""Clipping and one optimizer step, on a flat tensor for each layer. Each function builds one system's step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from benchmarks.floors import Shape
from benchmarks.systems.base import LR, RECIPE
from benchmarks.timing import DEVICE, DTYPE
from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import Hyper, Piece, Shard

Step = Callable[[], object]
HYPER = Hyper(LR, RECIPE.beta1, RECIPE.beta2, RECIPE.eps, RECIPE.weight_decay)
OPTIONS = {"lr": LR, "betas": (HYPER.beta1, HYPER.beta2), "eps": HYPER.eps, "weight_decay": HYPER.weight_decay}


def new_parameters(shape: Shape) -> list[Tensor]:
    parameters = [torch.randn(size, device=DEVICE) for size in shape.parameter_runs]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def ours(parameters: Sequence[Tensor], lamb: bool) -> Step:
    """It also writes the half-precision weights, which the others leave to autocast."""
    shards = [
        Shard(p, torch.zeros_like(p), torch.zeros_like(p), p.to(DTYPE), [Piece(0, len(p), number, True)])
        for number, p in enumerate(parameters)
    ]
    grads = [torch.randn_like(shard.weights) for shard in shards]
    updates, tensors = torch.zeros((), dtype=torch.float64, device=DEVICE), len(shards) * lamb
    return lambda: optimizer_step(shards, grads, updates, HYPER, max_norm=RECIPE.max_grad_norm, lamb_tensors=tensors)


def _after_clipping(parameters: Sequence[Tensor], optimizer: torch.optim.Optimizer) -> Step:
    return lambda: (clip_grad_norm_(parameters, RECIPE.max_grad_norm), optimizer.step())


def eager(parameters: Sequence[Tensor], lamb: bool) -> Step:
    if lamb:
        return plain(parameters, lamb)
    return _after_clipping(parameters, torch.optim.AdamW(parameters, fused=True, **OPTIONS))  # type: ignore[arg-type]


def plain(parameters: Sequence[Tensor], lamb: bool) -> Step:
    """The formulas, for the compiler to fuse. PyTorch has no LAMB of its own."""
    state = [(p, p.grad, torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]
    count = torch.zeros((), device=DEVICE)

    def step() -> None:
        count.add_(1)
        norm = torch.stack([grad.norm() for _, grad, _, _ in state]).norm()  # type: ignore[union-attr]
        clip = (RECIPE.max_grad_norm / norm).clamp(max=1)
        for weights, grad, mean, variance in state:
            clipped = grad * clip
            mean.lerp_(clipped, 1 - HYPER.beta1)
            variance.lerp_(clipped.square(), 1 - HYPER.beta2)
            update = mean / (1 - HYPER.beta1**count) / ((variance / (1 - HYPER.beta2**count)).sqrt() + HYPER.eps)
            update = update + HYPER.weight_decay * weights
            weights.sub_(update * (LR * weights.norm() / update.norm() if lamb else LR))

    return step


def apex(parameters: Sequence[Tensor], lamb: bool) -> Step:
    from apex.optimizers import FusedAdam, FusedLAMB

    if lamb:
        return FusedLAMB(parameters, max_grad_norm=RECIPE.max_grad_norm, **OPTIONS).step
    return _after_clipping(parameters, FusedAdam(parameters, **OPTIONS))
