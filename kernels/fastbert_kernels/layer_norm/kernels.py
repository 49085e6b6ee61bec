"""Bias, dropout, residual and layer norm, in one pass each way."""

from fastbert_kernels.dropout import keep_tile
from fastbert_kernels.language import tl, triton


@triton.jit
def load_vector(Vector, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    return tl.load(Vector + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def load_rows(Matrix, rows, live, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    at = rows.to(tl.int64)[:, None] * WIDTH + columns
    return tl.load(Matrix + at, mask=live[:, None] & (columns < WIDTH), other=0.0).to(tl.float32)


@triton.jit
def store_rows(Matrix, rows, live, tile, WIDTH: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(Matrix + rows.to(tl.int64)[:, None] * WIDTH + columns, tile, mask=live[:, None] & (columns < WIDTH))


@triton.jit
def drop(tile, rows, Seed, threshold, keep_scale):
    if Seed is not None:
        tile = tl.where(keep_tile(tl.load(Seed), rows, 0, threshold, tile.shape[1]), tile * keep_scale, 0.0)
    return tile


@triton.jit
def normalize(x, rows, live, Weight, Bias, Normalized, InverseStd, eps, WIDTH: tl.constexpr):
    """Layer norm of a tile that is zero beyond WIDTH. Saves what backward needs, if asked."""
    COLUMNS: tl.constexpr = x.shape[1]
    mean = tl.sum(x, 1) / WIDTH
    centered = tl.where(tl.arange(0, COLUMNS)[None, :] < WIDTH, x - mean[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / WIDTH + eps)
    normalized = centered * inverse_std[:, None]
    if Normalized is not None:
        store_rows(Normalized, rows, live, normalized, WIDTH)
        tl.store(InverseStd + rows, inverse_std, mask=live)
    return normalized * load_vector(Weight, WIDTH, COLUMNS) + load_vector(Bias, WIDTH, COLUMNS)


@triton.jit(do_not_specialize=["count", "threshold"])
def layer_norm_forward_kernel(
    X, XBias, Residual, Weight, Bias, Out, NarrowOut, Normalized, InverseStd, count, eps, Seed, threshold, keep_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    x = load_rows(X, rows, live, WIDTH, COLUMNS)
    if XBias is not None:
        x += load_vector(XBias, WIDTH, COLUMNS)
    x = drop(x, rows, Seed, threshold, keep_scale)
    if Residual is not None:
        x += load_rows(Residual, rows, live, WIDTH, COLUMNS)
    out = normalize(x, rows, live, Weight, Bias, Normalized, InverseStd, eps, WIDTH)
    store_rows(Out, rows, live, out, WIDTH)
    if NarrowOut is not None:
        store_rows(NarrowOut, rows, live, out, WIDTH)


@triton.jit(do_not_specialize=["count", "threshold"])
def layer_norm_backward_kernel(
    Grad, Normalized, InverseStd, Weight, GradSum, GradX, Partials, count, Seed, threshold, keep_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, DROP_AFTER_NORM: tl.constexpr,
):  # fmt: skip
    """GradSum is the residual's gradient. Partials is [3, programs, WIDTH]: weight, bias and x's bias."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    weight = load_vector(Weight, WIDTH, COLUMNS)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_x_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, count, programs * ROWS):
        rows = first + tl.arange(0, ROWS)
        live = rows < count
        grad = load_rows(Grad, rows, live, WIDTH, COLUMNS)
        normalized = load_rows(Normalized, rows, live, WIDTH, COLUMNS)
        inverse_std = tl.load(InverseStd + rows, mask=live, other=0.0)[:, None]
        if DROP_AFTER_NORM:
            grad = drop(grad, rows, Seed, threshold, keep_scale)
        grad_weight += grad * normalized
        grad_bias += grad
        grad *= weight
        along = tl.sum(grad * normalized, 1)[:, None] / WIDTH
        grad = (grad - tl.sum(grad, 1)[:, None] / WIDTH - normalized * along) * inverse_std
        store_rows(GradSum, rows, live, grad, WIDTH)
        if GradX is not None:
            grad = drop(grad, rows, Seed, threshold, keep_scale)
            store_rows(GradX, rows, live, grad, WIDTH)
            grad_x_bias += grad

    columns = tl.arange(0, COLUMNS)
    Partials += program * WIDTH + columns
    tl.store(Partials, tl.sum(grad_weight, 0), mask=columns < WIDTH)
    tl.store(Partials + programs * WIDTH, tl.sum(grad_bias, 0), mask=columns < WIDTH)
    tl.store(Partials + 2 * programs * WIDTH, tl.sum(grad_x_bias, 0), mask=columns < WIDTH)
