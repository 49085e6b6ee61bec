"""Bias, dropout, residual and layer norm as one operator."""

import torch
from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.autograd import backward_follows, differentiable
from fastbert_kernels.backend import use_triton
from fastbert_kernels.layer_norm import launch, reference


def _backward(
    grad: Tensor, normalized: Tensor, inverse_std: Tensor, weight: Tensor, rate: float, seed: Tensor | None
) -> list[Tensor]:
    grad_x = torch.empty_like(grad)
    return [grad_x, *launch.backward(grad, normalized, inverse_std, weight, rate, seed, grad_x)]


_add_layer_norm = differentiable(
    "add_layer_norm",
    launch.forward,
    _backward,
    outputs=("out", "normalized", "inverse_std"),
    gradients=("x", "residual", "weight", "bias", "x_bias"),
)


def check_vectors(width: int, **vectors: Tensor | None) -> None:
    for name, vector in vectors.items():
        if vector is not None and vector.shape != (width,):
            raise ValueError(f"{name} must be [{width}], not {list(vector.shape)}")


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    x_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-12,
) -> Tensor:
    """norm(dropout(x + x_bias) + residual) over the last dimension, in the wider type of x and residual."""
    width = x.shape[-1]
    check_vectors(width, weight=weight, bias=bias, x_bias=x_bias)
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual must be {list(x.shape)} as x is, not {list(residual.shape)}")
    if not use_triton(x):
        return reference.add_layer_norm(x, residual, weight, bias, x_bias=x_bias, dropout_p=dropout_p, eps=eps)
    training = backward_follows(x, residual, weight, bias, x_bias)
    rows = (x.reshape(-1, width), x_bias, None if residual is None else residual.reshape(-1, width))
    seed = dropout.draw_seed(x.device, dropout_p)
    return _add_layer_norm(*rows, weight, bias, eps, dropout_p, seed, training).view(x.shape)
