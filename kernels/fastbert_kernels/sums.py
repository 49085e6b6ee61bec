"""Sums that are kept in fp32 and taken in a fixed order, so that every run gives the same bits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels.backend import ceil_div
from fastbert_kernels.language import tl, triton
from fastbert_kernels.launch import is_traced, launch

Unfinished = tuple[Tensor, Sequence[Tensor]]
"""The partial sums [parts, programs, width] that a kernel left, and a vector for each of up to three parts."""
MOST_UNFINISHED = 4
COLUMNS = 16


@triton.jit
def _store_sums(Sums, columns, sums, inside, ACCUMULATE: tl.constexpr):
    if Sums is not None:
        if ACCUMULATE:
            sums += tl.load(Sums + columns, mask=inside, other=0.0)
        tl.store(Sums + columns, sums, mask=inside)


@triton.jit
def _finish(
    Partials, First, Second, Third, rows, width, ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    if Partials is not None:
        parts: tl.constexpr = 1 + (Second is not None) + (Third is not None)
        blocks = tl.cdiv(width, COLUMNS)
        part = tl.program_id(0) // blocks
        if part < parts:
            columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
            inside = columns < width
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(0, rows, ROWS):
                row = start + tl.arange(0, ROWS)[:, None]
                at = (part * rows + row).to(tl.int64) * width + columns[None, :]
                total += tl.load(Partials + at, mask=(row < rows) & inside[None, :], other=0.0)
            sums = tl.sum(total, 0)
            if part == 0:
                _store_sums(First, columns, sums, inside, ACCUMULATE)
            elif part == 1:
                _store_sums(Second, columns, sums, inside, ACCUMULATE)
            else:
                _store_sums(Third, columns, sums, inside, ACCUMULATE)


@triton.jit(do_not_specialize=["a_rows", "b_rows", "c_rows", "d_rows"])
def column_sums_kernel(
    A, A0, A1, A2, a_rows, a_width, B, B0, B1, B2, b_rows, b_width,
    C, C0, C1, C2, c_rows, c_width, D, D0, D1, D2, d_rows, d_width,
    ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Four sets of partial sums, which is all that a layer leaves."""
    if tl.program_id(1) == 0:
        _finish(A, A0, A1, A2, a_rows, a_width, ACCUMULATE, ROWS, COLUMNS)
    elif tl.program_id(1) == 1:
        _finish(B, B0, B1, B2, b_rows, b_width, ACCUMULATE, ROWS, COLUMNS)
    elif tl.program_id(1) == 2:
        _finish(C, C0, C1, C2, c_rows, c_width, ACCUMULATE, ROWS, COLUMNS)
    else:
        _finish(D, D0, D1, D2, d_rows, d_width, ACCUMULATE, ROWS, COLUMNS)


def finish_sums(unfinished: Sequence[Unfinished], accumulate: bool = False) -> None:
    """Write each vector, or add to it, in one launch."""
    arguments: list[Any] = []
    programs = 0
    for partials, vectors in unfinished:
        parts, rows, width = partials.shape
        arguments += (partials, *vectors, *(None,) * (3 - parts), rows, width)
        programs = max(programs, parts * ceil_div(width, COLUMNS))
    arguments += (None,) * 6 * (MOST_UNFINISHED - len(unfinished))
    grid = (programs, len(unfinished))
    launch(column_sums_kernel, grid, *arguments, ACCUMULATE=accumulate, ROWS=256, COLUMNS=COLUMNS)


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> Tensor:
    """`total += left @ right` inside the matmul, or `=`. `total` may be of another type than the operands."""
    if total.dtype != left.dtype:
        if total.dtype != torch.float32:
            # A matmul writes its operands' type or fp32, and no other.
            return (total.copy_ if overwrite else total.add_)(torch.mm(left, right))
        if total.is_cuda and not is_traced(total):
            return torch.addmm(total, left, right, beta=0 if overwrite else 1, out_dtype=total.dtype, out=total)
        left, right = left.to(total.dtype), right.to(total.dtype)
    return torch.mm(left, right, out=total) if overwrite else total.addmm_(left, right)
