"""Bias, dropout, residual and layer norm, in one pass each way."""

from fastbert_kernels.dropout import keep_tile
from fastbert_kernels.language import tl, triton


@triton.jit
def row_columns(widest: tl.constexpr, COLUMNS: tl.constexpr):
    """[1, COLUMNS], of which a thread takes 16 bytes of the widest type at a time.

    Under autocast Triton would go by the narrowest, and each fp32 load would then use half of every sector.
    """
    return tl.max_contiguous(tl.arange(0, COLUMNS), 128 // widest.primitive_bitwidth)[None, :]


@triton.jit
def load_vector(Vector, columns, WIDTH: tl.constexpr):
    return tl.load(Vector + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def load_rows(Matrix, rows, live, columns, WIDTH: tl.constexpr):
    at = rows.to(tl.int64)[:, None] * WIDTH + columns
    return tl.load(Matrix + at, mask=live[:, None] & (columns < WIDTH), other=0.0).to(tl.float32)


@triton.jit
def store_rows(Matrix, rows, live, columns, tile, WIDTH: tl.constexpr):
    tl.store(Matrix + rows.to(tl.int64)[:, None] * WIDTH + columns, tile, mask=live[:, None] & (columns < WIDTH))


@triton.jit
def drop(tile, rows, Seed, threshold, keep_scale):
    if Seed is not None:
        tile = tl.where(keep_tile(tl.load(Seed), rows, 0, threshold, tile.shape[1]), tile * keep_scale, 0.0)
    return tile


@triton.jit
def normalize(x, rows, live, columns, Weight, Bias, Normalized, InverseStd, eps, WIDTH: tl.constexpr):
    """Layer norm of a tile that is zero beyond WIDTH. Saves what backward needs, if asked."""
    mean = tl.sum(x, 1) / WIDTH
    centered = tl.where(columns < WIDTH, x - mean[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / WIDTH + eps)
    normalized = centered * inverse_std[:, None]
    if Normalized is not None:
        store_rows(Normalized, rows, live, columns, normalized, WIDTH)
        tl.store(InverseStd + rows, inverse_std, mask=live)
    return normalized * load_vector(Weight, columns, WIDTH) + load_vector(Bias, columns, WIDTH)


@triton.jit(do_not_specialize=["count", "threshold"])
def layer_norm_forward_kernel(
    X, XBias, Residual, Weight, Bias, Out, OutHalf, Normalized, InverseStd, count, eps, Seed, threshold, keep_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, columns = rows < count, row_columns(Out.dtype.element_ty, COLUMNS)
    x = load_rows(X, rows, live, columns, WIDTH)
    if XBias is not None:
        x += load_vector(XBias, columns, WIDTH)
    x = drop(x, rows, Seed, threshold, keep_scale)
    if Residual is not None:
        x += load_rows(Residual, rows, live, columns, WIDTH)
    out = normalize(x, rows, live, columns, Weight, Bias, Normalized, InverseStd, eps, WIDTH)
    store_rows(Out, rows, live, columns, out, WIDTH)
    if OutHalf is not None:
        store_rows(OutHalf, rows, live, columns, out, WIDTH)


@triton.jit(do_not_specialize=["count", "threshold"])
def layer_norm_backward_kernel(
    Grad, Normalized, InverseStd, Weight, GradSum, GradX, Partials, count, Seed, threshold, keep_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, DROP_AFTER_NORM: tl.constexpr,
):  # fmt: skip
    """GradSum is the residual's gradient. Partials is [3, programs, WIDTH]: weight, bias and x's bias."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns = row_columns(Grad.dtype.element_ty, COLUMNS)
    weight = load_vector(Weight, columns, WIDTH)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_x_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, count, programs * ROWS):
        rows = first + tl.arange(0, ROWS)
        live = rows < count
        grad = load_rows(Grad, rows, live, columns, WIDTH)
        normalized = load_rows(Normalized, rows, live, columns, WIDTH)
        inverse_std = tl.load(InverseStd + rows, mask=live, other=0.0)[:, None]
        if DROP_AFTER_NORM:
            grad = drop(grad, rows, Seed, threshold, keep_scale)
        grad_weight += grad * normalized
        grad_bias += grad
        grad *= weight
        along = tl.sum(grad * normalized, 1)[:, None] / WIDTH
        grad = (grad - tl.sum(grad, 1)[:, None] / WIDTH - normalized * along) * inverse_std
        store_rows(GradSum, rows, live, columns, grad, WIDTH)
        if GradX is not None:
            grad = drop(grad, rows, Seed, threshold, keep_scale)
            store_rows(GradX, rows, live, columns, grad, WIDTH)
            grad_x_bias += grad

    columns = tl.arange(0, COLUMNS)
    Partials += program * WIDTH + columns
    tl.store(Partials, tl.sum(grad_weight, 0), mask=columns < WIDTH)
    tl.store(Partials + programs * WIDTH, tl.sum(grad_bias, 0), mask=columns < WIDTH)
    tl.store(Partials + 2 * programs * WIDTH, tl.sum(grad_x_bias, 0), mask=columns < WIDTH)
