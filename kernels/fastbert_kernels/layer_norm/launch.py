"""Tile sizes and launches for layer norm. All tensors are contiguous and [rows, width]."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.backend import ceil_div, power_of_two
from fastbert_kernels.launch import launch
from fastbert_kernels.layer_norm import kernels
from fastbert_kernels.sums import finish_sums

MAX_WIDTH = 16_384
# Four for each multiprocessor of an H100. A constant, so that sums do not depend on the card.
BACKWARD_PROGRAMS = 528


def row_tile(width: int) -> dict[str, int]:
    return _row_tile(int(width))


@functools.cache
def _row_tile(width: int) -> dict[str, int]:
    """A program holds whole rows, at up to 16 values a thread. More than 16 rows would make its sums less exact."""
    if width > MAX_WIDTH:
        raise ValueError(f"the layer norm kernel takes rows of up to {MAX_WIDTH} values, not {width}")
    columns = max(32, power_of_two(width))
    warps = min(32, max(4, columns // 512))
    return {"WIDTH": width, "COLUMNS": columns, "ROWS": min(16, max(1, 2048 // columns)), "num_warps": warps}


def dropout_arguments(rate: float, seed: Tensor | None) -> tuple[Any, ...]:
    threshold, keep_scale = dropout.kernel_constants(rate)
    return seed if threshold else None, threshold, keep_scale


def new_saved(like: Tensor, count: int, training: bool) -> list[Tensor]:
    """Room for the normalized rows and their inverse deviations; none when no backward will follow."""
    count = count if training else 0
    return [like.new_empty((count, like.shape[1])), like.new_empty(count, dtype=torch.float32)]


def forward(
    x: Tensor, x_bias: Tensor | None, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float,
    rate: float, seed: Tensor | None, training: bool, *, reuse_x: bool = False, out_half: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    """The output, the normalized rows and their inverse deviations.

    With `reuse_x` the normalized rows take x's place, or at inference the output does. Under autocast they are then
    in 16 bits as x is, while the output is in fp32, and `out_half` gets a copy of it for the next matmul.
    """
    count, width = x.shape
    tile, widens = row_tile(width), residual is not None and residual.dtype != x.dtype
    in_place = reuse_x and not (training or widens)
    out = x if in_place else torch.empty_like(x, dtype=torch.float32) if widens else torch.empty_like(x)
    normalized = inverse_std = None
    if training:
        normalized, inverse_std = x if reuse_x else torch.empty_like(out), x.new_empty(count, dtype=torch.float32)
    launch(
        kernels.layer_norm_forward_kernel, (ceil_div(count, tile["ROWS"]),), x, x_bias, residual, weight, bias, out,
        out_half, normalized, inverse_std, count, eps, *dropout_arguments(rate, seed), **tile,
    )  # fmt: skip
    return [out, normalized, inverse_std]


def backward_partials(
    grad: Tensor, normalized: Tensor, inverse_std: Tensor, weight: Tensor, rate: float, seed: Tensor | None,
    grad_x: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Fill `grad_x`. Returns the residual's gradient, and partial sums for the weight, the bias and x's bias.

    With no `grad_x`, dropout came after the norm, as it does in the embeddings.
    """
    count, width = grad.shape
    tile = row_tile(width)
    blocks = ceil_div(count, tile["ROWS"])
    programs = min(blocks, BACKWARD_PROGRAMS) if type(blocks) is int else torch.sym_min(blocks, BACKWARD_PROGRAMS)
    grad_sum = torch.empty_like(grad)
    partials = grad.new_empty(3, programs, width, dtype=torch.float32)
    arguments = (grad, normalized, inverse_std, weight, grad_sum, grad_x, partials, count)
    launch(
        kernels.layer_norm_backward_kernel, (programs,), *arguments, *dropout_arguments(rate, seed),
        DROP_AFTER_NORM=grad_x is None, **tile,
    )  # fmt: skip
    return grad_sum, partials


def backward(
    grad: Tensor, normalized: Tensor, inverse_std: Tensor, weight: Tensor, rate: float, seed: Tensor | None,
    grad_x: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """As `backward_partials`, with the three sums finished."""
    grad_sum, partials = backward_partials(grad, normalized, inverse_std, weight, rate, seed, grad_x)
    sums = [torch.empty_like(weight) for _ in range(3)]
    finish_sums([(partials, sums)])
    return [grad_sum, *sums]
