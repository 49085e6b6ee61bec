"""Sums that are kept in fp32 and taken in a fixed order, so that every run gives the same bits."""

import torch
from torch import Tensor

from fastbert_kernels.backend import ceil_div, launch
from fastbert_kernels.language import tl, triton


@triton.jit(do_not_specialize=["rows"])
def _column_sums(Partials, First, Second, Third, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    part = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at = (part * rows + row).to(tl.int64) * width + columns[None, :]
        total += tl.load(Partials + at, mask=(row < rows) & (columns < width)[None, :], other=0.0)
    sums = tl.sum(total, 0)
    tl.store(First + columns, sums, mask=(columns < width) & (part == 0))
    if Second is not None:
        tl.store(Second + columns, sums, mask=(columns < width) & (part == 1))
    if Third is not None:
        tl.store(Third + columns, sums, mask=(columns < width) & (part == 2))


def column_sums(partials: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Finish up to three gradients from the partial sums [parts, programs, width] that a kernel left."""
    parts, rows, width = partials.shape
    sums = [partials.new_empty(width, dtype=dtype) for _ in range(parts)]
    outputs = [*sums, None, None][:3]
    launch(_column_sums, (ceil_div(width, 16), parts), partials, *outputs, rows, width, ROWS=256, COLUMNS=16)
    return sums


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right` inside the matmul. `total` may be fp32 while the operands are half."""
    if total.dtype == left.dtype:
        return total.addmm_(left, right)
    if total.is_cuda and not isinstance(total, torch._subclasses.FakeTensor):
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype))
