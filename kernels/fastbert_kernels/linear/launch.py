"""The matmuls next to GELU: cuBLAS and one fused pass, or one Triton matmul that ends in GELU.

`FASTBERT_MATMUL` picks between them. cuBLAS is the default until a measurement favours Triton.
"""

from typing import Literal

import torch
from torch import Tensor

from fastbert_kernels.backend import ceil_div, choice, dot_precision, launch
from fastbert_kernels.linear import kernels

Save = Literal["nothing", "slope", "input", "traced"]
"""What forward keeps for backward, which is told the same word.

"nothing" is inference. "slope" is whatever makes backward cheapest, in a shape that only backward understands.
"input" is for short memory: the caller drops GELU's output, and backward writes it again. "traced" is for
torch.compile, whose cached graphs fix every shape: it is always the input, whichever candidate runs.
"""

PASS_TILE = {"ROWS": 2, "COLUMNS": 1024}
ROWS_PER_SUM = 64
# By bytes an element. Left to itself, ptxas spills to stay within 128 registers.
MATMUL_TILES = {
    2: {"ROWS": 128, "COLUMNS": 128, "STEP": 64, "num_warps": 8, "num_stages": 3, "maxnreg": 255},
    4: {"ROWS": 64, "COLUMNS": 64, "STEP": 16, "num_warps": 8, "num_stages": 2},
}


def _triton_matmul() -> bool:
    return choice("FASTBERT_MATMUL", "cublas", "triton") == "triton"


def _grid(out: Tensor, rows: int, columns: int) -> tuple[int]:
    return (ceil_div(out.shape[0], rows) * ceil_div(out.shape[1], columns),)


def _matmul(
    left: Tensor, weight: Tensor, bias: Tensor | None, pre: Tensor | None, out: Tensor, *rest: Tensor | None
) -> None:
    tile = MATMUL_TILES[left.element_size()]
    shape = {"DEPTH": left.shape[1], "WIDTH": out.shape[1], "PRECISION": dot_precision(left.dtype)}
    grid = _grid(out, tile["ROWS"], tile["COLUMNS"])
    launch(kernels.gelu_matmul_kernel, grid, left, weight, bias, pre, out, *rest, left.shape[0], **shape, **tile)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, save: Save) -> tuple[Tensor | None, Tensor]:
    """What backward needs, and gelu(x @ weight.T + bias)."""
    if _triton_matmul():
        out = x.new_empty((x.shape[0], weight.shape[0]))
        saved = None if save == "nothing" else torch.empty_like(out)
        _matmul(x, weight, bias, saved, out, None, None)
        return saved, out
    pre = torch.nn.functional.linear(x, weight, bias)
    out = pre if save == "nothing" else torch.empty_like(pre)
    grid = _grid(pre, PASS_TILE["ROWS"], PASS_TILE["COLUMNS"])
    launch(kernels.gelu_forward_kernel, grid, pre, out, pre.shape[0], WIDTH=pre.shape[1], **PASS_TILE)
    return None if save == "nothing" else pre, out


def gelu_linear_backward(
    grad: Tensor, weight: Tensor, saved: Tensor, save: Save
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the gradient of gelu(pre) @ weight.T: pre's gradient, its partial column sums, and for "input" gelu(pre)."""
    count, width = saved.shape
    fused = _triton_matmul()
    group = MATMUL_TILES[saved.element_size()]["ROWS"] if fused else ROWS_PER_SUM
    sums = saved.new_empty((1, ceil_div(count, group), width), dtype=torch.float32)
    out = torch.empty_like(saved) if save == "input" else None
    if fused:
        grad_pre = torch.empty_like(saved)
        _matmul(grad, weight, None, saved, grad_pre, out, sums)
    else:
        grad_pre, grid = grad @ weight, _grid(saved, group, PASS_TILE["COLUMNS"])
        launch(
            kernels.gelu_backward_kernel, grid, grad_pre, saved, out, sums, count, WIDTH=width, GROUP=group, **PASS_TILE
        )
    return grad_pre, sums, out
