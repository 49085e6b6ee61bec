"""The matmuls next to GELU: cuBLAS and one fused pass, or one Triton matmul that ends in GELU.

Any candidate's backward can follow any candidate's forward. Saved [tokens, width] is GELU's input, and saved
[1, tokens, width] is its slope. All tensors are contiguous.
"""

from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fastbert_kernels.backend import ceil_div, dot_precision, launch
from fastbert_kernels.language import HAS_TRITON
from fastbert_kernels.linear import kernels
from fastbert_kernels.tuning import Cublas, Fused, Tile, card, chosen

if HAS_TRITON:
    from triton.tools.tensor_descriptor import TensorDescriptor

    class Descriptor(TensorDescriptor):
        def __post_init__(self) -> None:
            """Triton's checks take longer than the launch. `tuning.offered` and `_matmul` have made them."""


Save = Literal["nothing", "slope", "input", "traced"]
"""What forward keeps for backward, which is told the same word.

"nothing" is inference. "slope" is whatever makes backward cheapest: the slope where the matmul is fused, and the
input where cuBLAS has written it anyway. "input" is for short memory: the caller drops GELU's output, and backward
writes it again. "traced" is for torch.compile, whose cached graphs fix every shape: it is always the input.
"""

# The backward pass sums the bias gradient over up to this many rows, but over fewer if that gives too few programs:
# four for each multiprocessor of an H100. They are constants, so that sums do not depend on the card.
MOST_GROUP_ROWS, FEWEST_PROGRAMS = 128, 528


@cache
def _options(tile: Tile) -> dict[str, Any]:
    return tile.options("ROWS", "COLUMNS")


def _matmul(
    kernel: Any, fused: Fused, vector: Tensor, left: Tensor, weight: Tensor, wide: tuple[Any, ...], slope: bool
) -> None:
    """`wide` are the kernel's [tokens, width] matrices, of which all but the first may be None."""
    (count, depth), width, (rows, columns, *_), step = left.shape, wide[0].shape[1], fused.tile, fused.step
    if isinstance(left, FakeTensor) or not count:
        return
    forward = kernel is kernels.gelu_matmul_forward_kernel
    # Backward has the most to hold when it works the slope out from the input.
    strip = columns // (2 if forward or slope else 4)
    operands: list[Any] = [left, weight, *wide]
    # A descriptor starts on a multiple of 16 bytes, as whatever torch allocates does. A caller's view may not.
    if fused.descriptors and not (left.data_ptr() | weight.data_ptr()) % 16:
        layout = [count, width], [width, 1], [rows, strip]
        operands = [
            Descriptor(left, [count, depth], [depth, 1], [rows, step]),
            Descriptor(weight, weight.shape, weight.stride(), [columns, step] if forward else [step, columns]),
            *(None if matrix is None else Descriptor(matrix, *layout) for matrix in wide),
        ]
    programs = min(ceil_div(count, rows) * ceil_div(width, columns), fused.blocks * card(left.device).multiprocessors)
    launch(
        kernel, (programs,), vector, *operands, count, DEPTH=depth, WIDTH=width,
        STEP=step, STRIP=strip, PRECISION=dot_precision(left.dtype), SLOPE=slope, **_options(fused.tile),
    )  # fmt: skip


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, save: Save) -> tuple[Tensor | None, Tensor]:
    """What backward needs, and gelu(x @ weight.T + bias)."""
    count, (width, depth) = x.shape[0], map(int, weight.shape)
    candidate = chosen("gelu forward", x, (depth, width), count)
    if isinstance(candidate, Cublas):
        pre, tile = torch.nn.functional.linear(x, weight, bias), candidate.tile
        saved, out = (None, pre) if save == "nothing" else (pre, torch.empty_like(pre))
        grid = (ceil_div(count, tile.rows) * ceil_div(width, tile.columns),)
        launch(kernels.gelu_forward_kernel, grid, pre, out, count, WIDTH=width, **_options(tile))
        return saved, out
    out, slope = x.new_empty((count, width)), save == "slope"
    saved = None if save == "nothing" else x.new_empty((1, count, width) if slope else (count, width))
    _matmul(kernels.gelu_matmul_forward_kernel, candidate, bias, x, weight, (out, saved), slope)
    return saved, out


def gelu_linear_backward(
    grad: Tensor, weight: Tensor, saved: Tensor, save: Save
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the gradient of gelu(pre) @ weight.T: pre's gradient, its partial column sums, and for "input" gelu(pre)."""
    count, (depth, width), slope = grad.shape[0], map(int, weight.shape), saved.ndim == 3
    candidate = chosen("gelu backward", grad, (depth, width), count)
    tile, out = candidate.tile, torch.empty_like(saved) if save == "input" else None
    if isinstance(candidate, Cublas):
        across, group = ceil_div(width, tile.columns), MOST_GROUP_ROWS
        if isinstance(count, int):
            group = min(group, max(count * across // (FEWEST_PROGRAMS * tile.rows), 1) * tile.rows)
        grad_pre, groups = grad.mm(weight), ceil_div(count, group)
        sums = grad.new_empty((1, groups, width), dtype=torch.float32)
        launch(
            kernels.gelu_backward_kernel, (groups * across,), sums, grad_pre, saved, out, count, group,
            WIDTH=width, SLOPE=slope, **_options(tile),
        )  # fmt: skip
        return grad_pre, sums, out
    grad_pre = grad.new_empty((count, width))
    sums = grad.new_empty((1, ceil_div(count, tile.rows), width), dtype=torch.float32)
    _matmul(kernels.gelu_matmul_backward_kernel, candidate, sums, grad, weight, (grad_pre, saved, out), slope)
    return grad_pre, sums, out
