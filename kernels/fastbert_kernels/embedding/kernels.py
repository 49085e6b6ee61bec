"""The sum of the embeddings with its norm and dropout, and a gradient of the tables that needs no atomics.

Each lookup gets a key: its row in the tables laid end to end. With the keys sorted, a table row's
gradient is the sum over one run of them. Whole chunks of a run are summed first, in parallel, so that a row
looked up by every second token is no long chain of work for one program.
"""

from fastbert_kernels.language import tl, triton
from fastbert_kernels.layer_norm.kernels import drop, load_rows, normalize, row_columns, store_rows


@triton.jit
def _look_up(Table, Ids, Keys, rows, live, size, first_key, frozen, columns, WIDTH: tl.constexpr):
    """An id out of range gives NaN: raising would mean waiting for the GPU."""
    ids = tl.load(Ids + rows, mask=live, other=0)
    valid = (ids >= 0) & (ids < size)
    tl.store(Keys + rows, tl.where(valid & (ids != frozen), first_key + ids, -1), mask=live)
    return tl.where(valid[:, None], load_rows(Table, ids, live & valid, columns, WIDTH), float("nan"))


@triton.jit(do_not_specialize=["count", "words", "positions", "types", "padding_id", "padding_position", "threshold"])
def embedding_forward_kernel(
    Words, Positions, Types, WordIds, PositionIds, TypeIds, Weight, Bias, Out, Normalized, InverseStd, Keys,
    count, words, positions, types, padding_id, padding_position, eps, Seed, threshold, keep_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, columns = rows < count, row_columns(Out.dtype.element_ty, COLUMNS)
    x = _look_up(Words, WordIds, Keys, rows, live, words, 0, padding_id, columns, WIDTH)
    if TypeIds is not None:
        x += _look_up(Types, TypeIds, Keys + count + count, rows, live, types, words + positions, -1, columns, WIDTH)
    x += _look_up(Positions, PositionIds, Keys + count, rows, live, positions, words, padding_position, columns, WIDTH)
    out = normalize(x, rows, live, columns, Weight, Bias, Normalized, InverseStd, eps, WIDTH)
    store_rows(Out, rows, live, columns, drop(out, rows, Seed, threshold, keep_scale), WIDTH)


@triton.jit
def _add_rows(total, Matrix, Order, count, start, end, columns, WIDTH: tl.constexpr):
    """Add rows `start` to `end` of Matrix, or the tokens that Order lists there."""
    for first in range(start, end, total.shape[0]):
        rows = first + tl.arange(0, total.shape[0])
        live = rows < end
        if Order is not None:
            rows = tl.load(Order + rows, mask=live, other=0).to(tl.int32) % count
        at = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        total += tl.load(Matrix + at, mask=live[:, None] & (columns < WIDTH)[None, :], other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["count"])
def embedding_chunk_sums_kernel(
    Grad, Keys, Order, ChunkSums, count,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunk, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start = chunk * CHUNK
    if tl.load(Keys + start) == tl.load(Keys + start + CHUNK - 1):
        total = _add_rows(
            tl.zeros((ROWS, COLUMNS), tl.float32), Grad, Order, count, start, start + CHUNK, columns, WIDTH
        )
        tl.store(ChunkSums + chunk.to(tl.int64) * WIDTH + columns, tl.sum(total, 0), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["count", "words", "positions"])
def embedding_table_gradient_kernel(
    Grad, RunStarts, Order, ChunkSums, GradWords, GradPositions, GradTypes, count, words, positions,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    # The last keys, those of segments and positions, have the longest runs and so go first.
    key = tl.num_programs(0) - 1 - tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(RunStarts + key), tl.load(RunStarts + key + 1)
    whole_start = tl.minimum(tl.cdiv(start, CHUNK) * CHUNK, end)
    whole_end = tl.maximum(end // CHUNK * CHUNK, whole_start)
    total = _add_rows(tl.zeros((ROWS, COLUMNS), tl.float32), Grad, Order, count, start, whole_start, columns, WIDTH)
    total = _add_rows(total, ChunkSums, None, count, whole_start // CHUNK, whole_end // CHUNK, columns, WIDTH)
    sums = tl.sum(_add_rows(total, Grad, Order, count, whole_end, end, columns, WIDTH), 0)
    row = key.to(tl.int64)
    if key < words:
        tl.store(GradWords + row * WIDTH + columns, sums, mask=columns < WIDTH)
    elif key < words + positions:
        tl.store(GradPositions + (row - words) * WIDTH + columns, sums, mask=columns < WIDTH)
    else:
        tl.store(GradTypes + (row - words - positions) * WIDTH + columns, sums, mask=columns < WIDTH)
