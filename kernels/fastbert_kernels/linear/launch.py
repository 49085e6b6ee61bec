"""The matmuls next to GELU: cuBLAS and one fused pass, or one Triton matmul that ends in GELU.

`FASTBERT_MATMUL` picks between them. cuBLAS is the default until a measurement favours Triton.
"""

import torch
from torch import Tensor

from fastbert_kernels.backend import ceil_div, choice, dot_precision, launch
from fastbert_kernels.linear import kernels
from fastbert_kernels.sums import column_sums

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


def _matmul(left: Tensor, weight: Tensor, bias: Tensor | None, pre: Tensor, sums: Tensor | None) -> Tensor:
    out, tile = torch.empty_like(pre), MATMUL_TILES[left.element_size()]
    shape = {"DEPTH": left.shape[1], "WIDTH": out.shape[1], "PRECISION": dot_precision(left.dtype)}
    grid = _grid(out, tile["ROWS"], tile["COLUMNS"])
    launch(kernels.gelu_matmul_kernel, grid, left, weight, bias, pre, out, sums, left.shape[0], **shape, **tile)
    return out


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """x @ weight.T + bias, and its GELU."""
    if _triton_matmul():
        pre = x.new_empty((x.shape[0], weight.shape[0]))
        return pre, _matmul(x, weight, bias, pre, None)
    pre = torch.addmm(bias, x, weight.T)
    out = torch.empty_like(pre)
    grid = _grid(pre, PASS_TILE["ROWS"], PASS_TILE["COLUMNS"])
    launch(kernels.gelu_forward_kernel, grid, pre, out, pre.shape[0], WIDTH=pre.shape[1], **PASS_TILE)
    return pre, out


def gelu_linear_backward(grad: Tensor, weight: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of gelu(pre) @ weight.T, the gradient of `pre` and its column sums."""
    count, width = pre.shape
    fused = _triton_matmul()
    group = MATMUL_TILES[pre.element_size()]["ROWS"] if fused else ROWS_PER_SUM
    sums = pre.new_empty((1, ceil_div(count, group), width), dtype=torch.float32)
    if fused:
        grad_pre = _matmul(grad, weight, None, pre, sums)
    else:
        grad_pre, grid = grad @ weight, _grid(pre, group, PASS_TILE["COLUMNS"])
        launch(kernels.gelu_backward_kernel, grid, grad_pre, pre, sums, count, WIDTH=width, GROUP=group, **PASS_TILE)
    return grad_pre, column_sums(sums, pre.dtype)[0]
