"""The matmuls next to GELU: cuBLAS and one fused pass, or one Triton matmul that ends in GELU.

Any candidate's backward can follow any candidate's forward. Saved [tokens, width] is GELU's input, and saved
[1, tokens, width] is its slope. All tensors are contiguous.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastbert_kernels.backend import ceil_div, dot_precision
from fastbert_kernels.language import HAS_TRITON
from fastbert_kernels.launch import is_traced, launch
from fastbert_kernels.linear import kernels
from fastbert_kernels.tuning import Fused, card, chosen, matmul_order, per_choice

if HAS_TRITON:
    from triton.tools.tensor_descriptor import TensorDescriptor


Save = Literal["nothing", "slope", "input", "traced"]
"""What forward keeps for backward, which is told the same word.

"nothing" is inference. "slope" is whatever makes backward cheapest: the slope where the matmul is fused, and the
input where cuBLAS has written it anyway. "input" is for short memory: the caller drops GELU's output, and backward
writes it again. "traced" is for torch.compile, whose cached graphs fix every shape: it is always the input.
"""

# The backward pass sums the bias gradient over up to this many rows, but over fewer if that gives too few programs:
# four for each multiprocessor of an H100. They are constants, so that sums do not depend on the card.
MOST_GROUP_ROWS, FEWEST_PROGRAMS = 128, 528


class Tiling(NamedTuple):
    fused: Fused | None
    grid: tuple[int]
    options: dict[str, Any]
    group_rows: int
    sums_shape: tuple[int, int, int]
    """Backward leaves column sums for each group of rows."""


@per_choice
def _tiling(
    forward: bool, count: int, weight_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, order: str
) -> Tiling:
    depth, width = map(int, weight_shape[::-1] if forward else weight_shape)
    candidate = chosen("gelu forward" if forward else "gelu backward", dtype, (depth, width), count, device)
    tile, fused = candidate.tile, candidate if isinstance(candidate, Fused) else None
    options, across, rows = (
        {"WIDTH": width, **tile.options("ROWS", "COLUMNS")},
        ceil_div(width, tile.columns),
        tile.rows,
    )
    if not forward and not fused:
        steps = count * across // (FEWEST_PROGRAMS * rows) if isinstance(count, int) else MOST_GROUP_ROWS
        rows = min(MOST_GROUP_ROWS, max(steps, 1) * rows)
    programs: Any = ceil_div(count, rows) * across
    if fused:
        programs = torch.sym_min(programs, fused.blocks * card(device).multiprocessors)
        options |= {"DEPTH": depth, "STEP": fused.step}
    return Tiling(fused, (programs,), options, rows, (1, ceil_div(count, rows), width))


def _tiling_for(forward: bool, left: Tensor, weight: Tensor) -> Tiling:
    # Symbolic sizes cannot be a cache's keys.
    tiling = _tiling.__wrapped__ if is_traced(left) else _tiling
    return tiling(forward, left.shape[0], weight.shape, left.dtype, left.device, matmul_order())


def _matmul(
    kernel: Any, tiling: Tiling, vector: Tensor, left: Tensor, weight: Tensor, wide: tuple[Any, ...], slope: bool
) -> None:
    """`wide` are the kernel's [tokens, width] matrices, of which all but the first may be None."""
    # A descriptor needs memory, and at least one row.
    if is_traced(left) or not left.shape[0]:
        return
    assert tiling.fused
    ((rows, columns, *_), step, _, descriptors), (count, depth), width = tiling.fused, left.shape, tiling.sums_shape[2]
    forward = kernel is kernels.gelu_matmul_forward_kernel
    # Backward has the most to hold when it works the slope out from the input.
    strip = columns // (2 if forward or slope else 4)
    operands: list[Any] = [left, weight, *wide]
    # A descriptor starts on a multiple of 16 bytes, as whatever torch allocates does. A caller's view may not.
    if descriptors and not (left.data_ptr() | weight.data_ptr()) % 16:
        layout = [count, width], [width, 1], [rows, strip]
        operands = [
            TensorDescriptor(left, [count, depth], [depth, 1], [rows, step]),
            TensorDescriptor(
                weight, [*weight.shape], [*weight.stride()], [columns, step] if forward else [step, columns]
            ),
            *(None if matrix is None else TensorDescriptor(matrix, *layout) for matrix in wide),
        ]
    precision = dot_precision(left.dtype)
    launch(
        kernel, tiling.grid, vector, *operands, count, STRIP=strip, PRECISION=precision, SLOPE=slope, **tiling.options
    )


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, save: Save) -> tuple[Tensor | None, Tensor]:
    """What backward needs, and gelu(x @ weight.T + bias)."""
    tiling, count = _tiling_for(True, x, weight), x.shape[0]
    if not tiling.fused:
        pre = torch.nn.functional.linear(x, weight, bias)
        saved, out = (None, pre) if save == "nothing" else (pre, torch.empty_like(pre))
        launch(kernels.gelu_forward_kernel, tiling.grid, pre, out, count, **tiling.options)
        return saved, out
    shape, slope = (count, weight.shape[0]), save == "slope"
    saved, out = None if save == "nothing" else x.new_empty((1, *shape) if slope else shape), x.new_empty(shape)
    _matmul(kernels.gelu_matmul_forward_kernel, tiling, bias, x, weight, (out, saved), slope)
    return saved, out


def gelu_linear_backward(
    grad: Tensor, weight: Tensor, saved: Tensor, save: Save
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the gradient of gelu(pre) @ weight.T: pre's gradient, its partial column sums, and for "input" gelu(pre)."""
    tiling, count, slope = _tiling_for(False, grad, weight), grad.shape[0], saved.ndim == 3
    sums, out = (
        grad.new_empty(*tiling.sums_shape, dtype=torch.float32),
        torch.empty_like(saved) if save == "input" else None,
    )
    if tiling.fused:
        grad_pre = grad.new_empty((count, weight.shape[1]))
        _matmul(kernels.gelu_matmul_backward_kernel, tiling, sums, grad, weight, (grad_pre, saved, out), slope)
    else:
        grad_pre = grad.mm(weight)
        arguments = (sums, grad_pre, saved, out, count, tiling.group_rows)
        launch(kernels.gelu_backward_kernel, tiling.grid, *arguments, SLOPE=slope, **tiling.options)
    return grad_pre, sums, out
