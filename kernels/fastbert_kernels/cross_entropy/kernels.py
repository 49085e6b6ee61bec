"""Softmax cross-entropy over logits that the decoder matmul left with no bias and with padded columns."""

from fastbert_kernels.language import LOG2_E, tl, triton


@triton.jit
def _load_bias(Bias, columns, vocabulary, padded):
    """-inf in the padding, which takes it out of the softmax."""
    bias = 0.0
    if Bias is not None:
        bias = tl.load(Bias + columns, mask=columns < padded, other=0.0).to(tl.float32)
    return tl.where(columns < vocabulary, bias, float("-inf"))


@triton.jit(do_not_specialize=["ignore_index", "vocabulary"])
def cross_entropy_forward_kernel(
    Logits, Bias, Labels, Losses, LogSums, ignore_index, vocabulary, padded, COLUMNS: tl.constexpr
):
    """A label out of range gives NaN: raising would mean waiting for the GPU."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(Labels + row)
    if label == ignore_index:
        tl.store(Losses + row, 0.0)
        tl.store(LogSums + 2 * row + tl.arange(0, 2), 0.0)
        return
    Logits += row * padded
    # Finite, so that a block of logits that are all -inf makes no NaN.
    peak, total = -1e38, 0.0
    for first in range(0, padded, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        logits = tl.load(Logits + columns, mask=columns < padded, other=0.0).to(tl.float32)
        logits += _load_bias(Bias, columns, vocabulary, padded)
        new_peak = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp2((peak - new_peak) * LOG2_E) + tl.sum(tl.exp2((logits - new_peak) * LOG2_E))
        peak = new_peak
    valid = (label >= 0) & (label < vocabulary)
    label = tl.where(valid, label, 0)
    log_total = tl.where(valid, tl.log(total), float("nan"))
    target = tl.load(Logits + label).to(tl.float32) + _load_bias(Bias, label, vocabulary, padded)
    tl.store(Losses + row, peak - target + log_total)
    tl.store(LogSums + 2 * row, peak)
    tl.store(LogSums + 2 * row + 1, log_total)


@triton.jit(do_not_specialize=["count", "ignore_index", "vocabulary"])
def cross_entropy_backward_kernel(
    Logits, Bias, Labels, LogSums, GradLosses, GradLogits, BiasSums, count, ignore_index, vocabulary, padded,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """The incoming gradient, and with it an fp16 loss scale, is applied in fp32 before anything is rounded."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    group, inside = tl.program_id(1), columns < padded
    bias = _load_bias(Bias, columns, vocabulary, padded)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for row in range(group * GROUP, tl.minimum(group * GROUP + GROUP, count)):
        at = tl.cast(row, tl.int64) * padded + columns
        logits = tl.load(Logits + at, mask=inside, other=0.0).to(tl.float32) + bias
        label, scale = tl.load(Labels + row), tl.load(GradLosses + row)
        grad = tl.exp2((logits - tl.load(LogSums + 2 * row) - tl.load(LogSums + 2 * row + 1)) * LOG2_E)
        grad = tl.where(columns == label.to(tl.int32), grad - 1.0, grad)
        grad = tl.where(label == ignore_index, 0.0, grad * scale)
        tl.store(GradLogits + at, grad, mask=inside)
        sums += grad
    tl.store(BiasSums + group.to(tl.int64) * padded + columns, sums, mask=inside)
