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
    inside = (rows < count - first_row) & (columns < WIDTH)
    return tl.cast(first_row, tl.int64) * WIDTH, rows * WIDTH + columns, inside


@triton.jit
def _load(Matrix, row, count, column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of a [count, WIDTH] matrix, given as a pointer or as a tensor descriptor. Beyond its edges lie zeros."""
    if isinstance(Matrix, tl.tensor):
        base, at, inside = _tile(row, count, column, WIDTH, ROWS, COLUMNS)
        return tl.load(Matrix + base + at, mask=inside, other=0.0)
    else:
        return Matrix.load([row, column])


@triton.jit
def _rounded(tile, Matrix):
    if isinstance(Matrix, tl.tensor):
        return tile.to(Matrix.dtype.element_ty)
    else:
        return tile.to(Matrix.dtype)


@triton.jit
def _store(Matrix, row, count, column, tile, WIDTH: tl.constexpr):
    if isinstance(Matrix, tl.tensor):
        base, at, inside = _tile(row, count, column, WIDTH, tile.shape[0], tile.shape[1])
        tl.store(Matrix + base + at, tile, mask=inside)
    else:
        Matrix.store([row, column], _rounded(tile, Matrix))


@triton.jit
def _through_gelu(grad, Saved, Out, row, count, column, WIDTH: tl.constexpr, SLOPE: tl.constexpr):
    """A tile of the gradient of GELU's input. Saved is GELU's slope or its input, and Out gets its output again."""
    saved = _load(Saved, row, count, column, WIDTH, grad.shape[0], grad.shape[1])
    if Out is not None:
        _store(Out, row, count, column, _gelu(saved), WIDTH)
    return grad * (saved.to(tl.float32) if SLOPE else _gelu_slope(saved))


@triton.jit
def _store_bias_sums(BiasSums, group, first_column, tile, WIDTH: tl.constexpr):
    columns = first_column + tl.arange(0, tile.shape[1])
    tl.store(BiasSums + tl.cast(group, tl.int64) * WIDTH + columns, tl.sum(tile, 0), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def gelu_forward_kernel(Pre, Out, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row, column = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    _store(Out, row, count, column, _gelu(_load(Pre, row, count, column, WIDTH, ROWS, COLUMNS)), WIDTH)


@triton.jit(do_not_specialize=["count", "group_rows"])
def gelu_backward_kernel(
    BiasSums, Grad, Saved, Out, count, group_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    """Takes Grad back through GELU in place, and leaves its column sums for each group of rows."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    group, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in range(group * group_rows, tl.minimum((group + 1) * group_rows, count), ROWS):
        grad = _load(Grad, row, count, column, WIDTH, ROWS, COLUMNS).to(tl.float32)
        grad = _through_gelu(grad, Saved, Out, row, count, column, WIDTH, SLOPE)
        _store(Grad, row, count, column, grad, WIDTH)
        sums += grad
    _store_bias_sums(BiasSums, group, column, sums, WIDTH)


@triton.jit
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _strips(tile, STRIP: tl.constexpr):
    """A tile's two or four strips of columns. An epilogue on one at a time needs fewer registers."""
    left, right = _halves(tile)
    if left.shape[1] == STRIP:
        return left, right
    else:
        first, second = _halves(left)
        third, fourth = _halves(right)
        return first, second, third, fourth


@triton.jit
def _product(
    Left, Weight, row, count, column, DEPTH: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth in range(0, DEPTH, STEP):
        left = _load(Left, row, count, depth, DEPTH, ROWS, STEP)
        if TRANSPOSED:
            right = tl.trans(_load(Weight, column, WIDTH, depth, DEPTH, COLUMNS, STEP))
        else:
            right = _load(Weight, depth, DEPTH, column, WIDTH, STEP, COLUMNS)
        product = tl.dot(left, right, product, input_precision=PRECISION)
    return product


@triton.jit(do_not_specialize=["count"])
def gelu_matmul_forward_kernel(
    Bias, Left, Weight, Out, Saved, count, DEPTH: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIP: tl.constexpr, PRECISION: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    """Out = gelu(Left @ Weight.T + Bias). Saved, if given, gets GELU's slope or its input.

    Each program takes tile after tile. While one ends a tile in GELU, another on its multiprocessor keeps the tensor
    cores busy. Neighbouring programs share their rows of Left, and the whole weight stays in L2.
    """
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS) * across, tl.num_programs(0)):
        row, first = tile // across * ROWS, tile % across * COLUMNS
        product = _product(Left, Weight, row, count, first, DEPTH, WIDTH, ROWS, COLUMNS, STEP, PRECISION, True)
        strips = _strips(product, STRIP)
        for strip in tl.static_range(COLUMNS // STRIP):
            column = first + strip * STRIP
            columns = column + tl.arange(0, STRIP)[None, :]
            # Rounded first, so that backward gets the same output from the saved input.
            pre = _rounded(strips[strip] + tl.load(Bias + columns, mask=columns < WIDTH, other=0.0), Out)
            if Saved is not None:
                _store(Saved, row, count, column, _gelu_slope(pre) if SLOPE else pre, WIDTH)
            _store(Out, row, count, column, _gelu(pre), WIDTH)


@triton.jit(do_not_specialize=["count"])
def gelu_matmul_backward_kernel(
    BiasSums, Left, Weight, Grad, Saved, Out, count, DEPTH: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, STRIP: tl.constexpr, PRECISION: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    """Grad = Left @ Weight taken back through GELU, with its column sums for each tile of rows."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS) * across, tl.num_programs(0)):
        row, first = tile // across * ROWS, tile % across * COLUMNS
        product = _product(Left, Weight, row, count, first, DEPTH, WIDTH, ROWS, COLUMNS, STEP, PRECISION, False)
        strips = _strips(product, STRIP)
        for strip in tl.static_range(COLUMNS // STRIP):
            column = first + strip * STRIP
            grad = _through_gelu(strips[strip], Saved, Out, row, count, column, WIDTH, SLOPE)
            _store(Grad, row, count, column, grad, WIDTH)
            _store_bias_sums(BiasSums, tile // across, column, grad, WIDTH)
