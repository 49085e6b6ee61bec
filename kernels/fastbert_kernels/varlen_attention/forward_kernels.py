"""Attention forward: the dropout mask at one bit a score, then an online softmax over key blocks."""

from fastbert_kernels.dropout import keep_word
from fastbert_kernels.language import LOG2_E, tl, triton
from fastbert_kernels.varlen_attention.tiles import (
    PADDING,
    dropped,
    fill_unattended,
    load_keep,
    load_tile,
    locate,
    padded_row,
    span,
    split,
    store_tile,
)

SIZES = ["sequences", "q_tokens", "k_tokens", "q_longest", "k_longest", "words"]


@triton.jit(do_not_specialize=SIZES)
def attention_mask_kernel(
    Keep, Seed, QBounds, KBounds, sequences, q_tokens, k_tokens, q_longest, k_longest, words,
    HEADS: tl.constexpr, QUERIES: tl.constexpr, THRESHOLD: tl.constexpr,
):  # fmt: skip
    """Keep is [heads, words, padded rows]. Drawn once here, it is read by forward and by backward.

    With the threshold a constant, the comparisons take a quarter of the instructions.
    """
    sequence, head, first = locate(q_longest, HEADS, QUERIES)
    q_start, q_length = span(QBounds, sequence, sequences, q_tokens)
    _, k_length = span(KBounds, sequence, sequences, k_tokens)
    if first >= q_length:
        return
    seed = tl.load(Seed)
    queries = first + tl.arange(0, QUERIES)
    rows = padded_row(q_tokens, sequences)
    Keep += head * words * rows + padded_row(q_start, sequence) + queries
    for word in range(tl.minimum(tl.cdiv(k_length, 32), words)):
        tl.store(Keep, keep_word(seed, q_start + queries, word, head, THRESHOLD), mask=queries < q_length)
        Keep += rows


@triton.jit(do_not_specialize=SIZES)
def attention_forward_kernel(
    Projected, Context, Out, LogSums, Keep, keep_scale,
    QBounds, KBounds, sequences, q_tokens, k_tokens, q_longest, k_longest, words,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    Q, K, V = split(Projected, Context, HEADS * DIM)
    sequence, head, first = locate(q_longest, HEADS, QUERIES)
    q_start, q_length = span(QBounds, sequence, sequences, q_tokens)
    k_start, k_length = span(KBounds, sequence, sequences, k_tokens)
    Out += (q_start * HEADS + head) * DIM
    if (sequence == sequences) | (q_length > q_longest) | (k_length > k_longest):
        fill_unattended(Out, HEADS * DIM, first, q_longest, q_length, sequence == sequences, DIM, QUERIES)
        return
    if first >= q_length:
        return

    q = load_tile(Q + q_start * Q_STRIDE + head * DIM, Q_STRIDE, first, q_length, QUERIES, DIM)
    K += k_start * K_STRIDE + head * DIM
    V += k_start * K_STRIDE + head * DIM
    queries, keys = first + tl.arange(0, QUERIES), tl.arange(0, KEYS)[None, :]
    rows, row = padded_row(q_tokens, sequences), padded_row(q_start, sequence)
    if QUERIES > PADDING:
        # The sequence may own only the first half of this tile's rows of Keep and LogSums.
        owned = queries < tl.cdiv(q_length, PADDING) * PADDING
        mask_rows = tl.where(owned, queries, queries - PADDING)
    else:
        owned, mask_rows = None, queries
    scale: tl.constexpr = LOG2_E / DIM**0.5
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for first_key in range(0, k_length, KEYS):
        k = load_tile(K, K_STRIDE, first_key, k_length, KEYS, DIM)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if first_key + KEYS > k_length:
            scores = tl.where(keys < k_length - first_key, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
        if Keep is not None:
            keep = tl.trans(load_keep(Keep + head * words * rows + row, rows, mask_rows, first_key, KEYS))
            weights = dropped(weights, keep, keep_scale)
        v = load_tile(V, K_STRIDE, first_key, k_length, KEYS, DIM)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision=PRECISION)

    total = tl.where(k_length > 0, total, 1.0)
    store_tile(Out, HEADS * DIM, first, q_length, out * (keep_scale / total)[:, None], DIM)
    if LogSums is not None:
        # Infinity gives the rows that pad the last tile a weight of zero in backward.
        log_sums = tl.where(queries < q_length, peak + tl.log2(total), float("inf"))
        tl.store(LogSums + head * rows + row + queries, log_sums, mask=owned)
