"""Exact GELU and its derivative, as passes of their own and as the epilogues of a matmul."""

from fastbert_kernels.language import tl, triton


@triton.jit
def _normal_cdf(x, dtype: tl.constexpr):
    if dtype == tl.float32:
        return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A third of erf's instructions. This minimax fit of log2(cdf(-a)) has a relative error under 6e-5
        # up to a = 5.5, an eighth of fp16's rounding, and under 4e-4 up to 13, a tenth of bf16's.
        a = tl.minimum(tl.abs(x), 14.0)
        fit = 3.76719542e-08 * a - 2.251777e-06
        fit = (fit * a + 5.79366883e-05) * a - 0.000850336539
        fit = (fit * a + 0.00801835859) * a - 0.0526175968
        fit = (fit * a - 0.460091088) * a - 1.15059485
        tail = tl.where(a < 14.0, tl.exp2(fit * a - 1.0), 0.0)
        return tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def _gelu(stored):
    x = stored.to(tl.float32)
    return x * _normal_cdf(x, stored.dtype)


@triton.jit
def _gelu_slope(stored):
    x = stored.to(tl.float32)
    return _normal_cdf(x, stored.dtype) + x * 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)


@triton.jit
def _tile(first_row, count, first_column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The offset of a tile's first row, the offsets from there, and which of them exist."""
    rows, columns = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    inside = rows < count - first_row
    if WIDTH % COLUMNS != 0:
        inside = inside & (columns < WIDTH)
    return tl.cast(first_row, tl.int64) * WIDTH, rows * WIDTH + columns, inside


@triton.jit
def _store_bias_sums(BiasSums, group, first_column, tile, WIDTH: tl.constexpr):
    columns = first_column + tl.arange(0, tile.shape[1])
    tl.store(BiasSums + group.to(tl.int64) * WIDTH + columns, tl.sum(tile, 0), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def gelu_forward_kernel(Pre, Out, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    base, at, inside = _tile(program // across * ROWS, count, program % across * COLUMNS, WIDTH, ROWS, COLUMNS)
    tl.store(Out + base + at, _gelu(tl.load(Pre + base + at, mask=inside, other=0.0)), mask=inside)


@triton.jit(do_not_specialize=["count"])
def gelu_backward_kernel(
    Grad, Pre, Out, BiasSums, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Turns Grad into Pre's gradient in place, and leaves its column sums for each GROUP of rows."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    group, first_column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(group * GROUP, tl.minimum(group * GROUP + GROUP, count), ROWS):
        base, at, inside = _tile(first, count, first_column, WIDTH, ROWS, COLUMNS)
        grad = tl.load(Grad + base + at, mask=inside, other=0.0).to(tl.float32)
        pre = tl.load(Pre + base + at, mask=inside, other=0.0)
        grad *= _gelu_slope(pre)
        if Out is not None:
            tl.store(Out + base + at, _gelu(pre), mask=inside)
        tl.store(Grad + base + at, grad, mask=inside)
        sums += grad
    _store_bias_sums(BiasSums, group, first_column, sums, WIDTH)


@triton.jit(do_not_specialize=["count"])
def gelu_matmul_kernel(
    Left, Weight, Bias, Pre, Out, Again, BiasSums, count, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Forward, with Bias: Pre = Left @ Weight.T + Bias and Out = gelu(Pre).

    Backward, with BiasSums: Out = (Left @ Weight) * gelu'(Pre), and its column sums for each tile of rows.
    Neighbouring programs share their rows of Left, and the whole weight stays in L2.
    """
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    group, first_column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth in range(0, DEPTH, STEP):
        base, at, inside = _tile(group * ROWS, count, depth, DEPTH, ROWS, STEP)
        left = tl.load(Left + base + at, mask=inside, other=0.0)
        if Bias is not None:
            w_base, w_at, w_inside = _tile(first_column, WIDTH, depth, DEPTH, COLUMNS, STEP)
            right = tl.trans(tl.load(Weight + w_base + w_at, mask=w_inside, other=0.0))
        else:
            w_base, w_at, w_inside = _tile(depth, DEPTH, first_column, WIDTH, STEP, COLUMNS)
            right = tl.load(Weight + w_base + w_at, mask=w_inside, other=0.0)
        product = tl.dot(left, right, product, input_precision=PRECISION)

    out_base, out_at, out_inside = _tile(group * ROWS, count, first_column, WIDTH, ROWS, COLUMNS)
    if Bias is not None:
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        pre = (product + tl.load(Bias + columns, mask=columns < WIDTH, other=0.0)).to(Out.dtype.element_ty)
        if Pre is not None:
            tl.store(Pre + out_base + out_at, pre, mask=out_inside)
        tl.store(Out + out_base + out_at, _gelu(pre), mask=out_inside)
    else:
        pre = tl.load(Pre + out_base + out_at, mask=out_inside, other=0.0)
        product *= _gelu_slope(pre)
        if Again is not None:
            tl.store(Again + out_base + out_at, _gelu(pre), mask=out_inside)
        tl.store(Out + out_base + out_at, product, mask=out_inside)
        _store_bias_sums(BiasSums, group, first_column, product, WIDTH)
