import pytest
import torch

from fastbert_kernels import BlockWeights, Sequences, attention_block, feed_forward_block
from tests import DEVICE
from tests.kernels.compare import (
    FP32_ROUNDINGS,
    assert_as_exact_as_pytorch,
    bounds,
    randn,
    reference_attention_block,
    reference_feed_forward_block,
    run,
)

pytestmark = pytest.mark.usefixtures("guarded")


def block_weights(width, wide, inner):
    return [randn(wide, width, scale=0.2), randn(wide), randn(width, inner, scale=0.2), *randn(3, width)]


@pytest.mark.parametrize("matmul", ["cublas", "triton"])
def test_feed_forward(dtype, matmul, monkeypatch):
    monkeypatch.setenv("FASTBERT_MATMUL", matmul)
    assert_as_exact_as_pytorch(
        lambda x, *w: feed_forward_block(x, BlockWeights(*w), dropout_p=0.1),
        lambda x, *w: reference_feed_forward_block(x, BlockWeights(*w), dropout_p=0.1),
        [randn(135, 72), *block_weights(72, 150, 150)],
        dtype,
    )


def check_attention(dtype, rows, kernel=attention_block):
    keys = Sequences(bounds([40, 7, 131]), 131)
    queries, count = (keys, 180) if rows is None else (Sequences(bounds(rows), 40), 45)

    def call(block):
        def function(x, *rest):
            context = None if rows is None else (rest[6], keys)
            return block(
                x, BlockWeights(*rest[:6]), queries, 2, context=context, attention_dropout_p=0.1, dropout_p=0.2
            )

        return function

    inputs = [randn(count, 48), *block_weights(48, 144, 48), *([] if rows is None else [randn(180, 48)])]
    roundings = 0 if rows is None else FP32_ROUNDINGS
    assert_as_exact_as_pytorch(call(kernel), call(reference_attention_block), inputs, dtype, roundings=roundings)


@pytest.mark.parametrize("rows", [None, [3, 1, 40]], ids=["all rows", "some rows"])
def test_attention(dtype, rows):
    check_attention(dtype, rows)


def test_the_bound_for_some_rows_fails_a_fault_of_two_millionths():
    with pytest.raises(AssertionError):
        check_attention(torch.float32, [3, 1, 40], lambda *x, **options: attention_block(*x, **options) * (1 + 2e-6))


def test_autocast_keeps_the_residual_stream_and_the_gradients_in_fp32():
    inputs = [randn(30, 32), *block_weights(32, 96, 32), *block_weights(32, 64, 64)]

    def layer(attend, feed_forward):
        def function(x, *w):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=x.dtype == torch.float32):
                x = attend(x, BlockWeights(*w[:6]), Sequences(bounds([30]), 30), 2)
                return feed_forward(x, BlockWeights(*w[6:]))

        return function

    ours = layer(attention_block, feed_forward_block)
    theirs = layer(reference_attention_block, reference_feed_forward_block)
    assert run(ours, inputs, torch.float32)[0].dtype == torch.float32
    assert_as_exact_as_pytorch(ours, theirs, inputs, torch.float32)
