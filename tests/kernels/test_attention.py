from itertools import cycle, islice

import pytest
import torch

from fastbert_kernels import Sequences, attention, cross_attention, dropout, sequences, tuning
from fastbert_kernels.sequences import AttentionLayout
from fastbert_kernels.varlen_attention import reference
from fastbert_kernels.varlen_attention.launch import Attention
from tests import DEVICE, REAL_GPU
from tests.kernels.compare import assert_as_exact_as_pytorch, bounds, mask, randn, run

pytestmark = pytest.mark.usefixtures("guarded")


def check(lengths, heads, dim, rate, dtype, slack=0):
    tokens, layout = sum(lengths) + slack, (bounds(lengths), max(lengths))
    keep = mask(rate, tokens, max(lengths), heads)
    assert_as_exact_as_pytorch(
        lambda qkv: attention(qkv, *layout, rate),
        lambda qkv: reference.attention(qkv, *layout, rate, keep=keep),
        [randn(tokens, 3, heads, dim)],
        dtype,
    )


class WithBias(torch.autograd.Function):
    """Attention over rows that a bias was added to, whose gradient comes from the kernels' partial sums."""

    @staticmethod
    def forward(ctx, q, kv, bias, queries, keys):
        ctx.launches = Attention((q + bias[0])[:, None], kv + bias[1:], AttentionLayout(queries, keys), 0.1)
        ctx.results = ctx.launches.forward(dropout.draw_seed(DEVICE, 0.1), True)
        return ctx.results[0].clone()

    @staticmethod
    def backward(ctx, grad):
        grad_q, grad_kv, sums = ctx.launches.backward(grad, *ctx.results, bias=True)
        return grad_q[:, 0], grad_kv, sums.sum((0, 1)).view(3, *grad.shape[1:]).to(grad.dtype), None, None


def candidates():
    """Pairs that cover both tables."""
    for size, dim in tuning.ATTENTION_FORWARD:
        forwards, backwards = tuning.ATTENTION_FORWARD[size, dim], tuning.ATTENTION_BACKWARD[size, dim]
        dtypes = cycle([torch.bfloat16, torch.float16] if size == 2 else [torch.float32])
        pairs = zip(cycle(forwards), cycle(backwards), dtypes)
        for (forward, _), (backward, _), dtype in islice(pairs, max(len(forwards), len(backwards))):
            yield pytest.param(dtype, dim, forward, backward, id=f"{dtype} {dim} {forward} and {backward}")


@pytest.mark.parametrize(("dtype", "dim", "forward", "backward"), list(candidates()))
def test_every_candidate(dtype, dim, forward, backward, monkeypatch):
    """A GPU keeps to those that it is offered."""
    if DEVICE.type != "cuda":
        monkeypatch.setitem(tuning.ATTENTION_FORWARD, (dtype.itemsize, dim), [(forward, tuning.ANY)])
        monkeypatch.setitem(tuning.ATTENTION_BACKWARD, (dtype.itemsize, dim), [(backward, tuning.ANY)])
    longest = 260 if dim == 64 else 70
    queries, keys = Sequences(bounds([70, 0, 3, 9]), 70), Sequences(bounds([longest, 9, 0, 64]), longest)
    keep = mask(0.1, 85, longest, 1)
    with tuning.pinned({"attention forward": str(forward), "attention backward": str(backward)}):
        assert_as_exact_as_pytorch(
            lambda *x: WithBias.apply(*x, queries, keys),
            lambda q, kv, bias: reference.cross_attention(q + bias[0], kv + bias[1:], queries, keys, 0.1, keep=keep),
            [randn(85, 1, dim), randn(longest + 80, 2, 1, dim), randn(3, 1, dim, scale=0.2)],
            dtype,
        )


def test_inference_writes_the_output_alone():
    qkv, layout = randn(20, 3, 2, 16), Sequences(bounds([20]), 20)
    out, *saved = Attention(qkv.flatten(1), None, AttentionLayout.of(layout), 0.0, heads=2).forward(None, False)
    assert saved == [None, None] and torch.equal(out, attention(qkv.requires_grad_(), *layout).flatten(1))


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_short_and_long_sequences_with_slack(dtype, rate):
    check([70, 0, 1, 33] if dtype == torch.float32 else [150, 0, 1, 70], 2, 64, rate, dtype, slack=5)


def test_lengths_at_the_edges_of_tiles():
    check([31, 32, 63, 64, 65, 127, 128, 129], 1, 64, 0.3, torch.float16)


@pytest.mark.parametrize("dim", [8, 26, 80])
def test_head_sizes(dim):
    check([67, 20], 2, dim, 0.1, torch.bfloat16)


def test_fewer_queries_than_keys(dtype):
    queries, keys = Sequences(bounds([5, 0, 40, 3]), 40), Sequences(bounds([140, 9, 20, 0]), 140)
    keep = mask(0.1, 50, 140, 2)
    assert_as_exact_as_pytorch(
        lambda q, kv: cross_attention(q, kv, queries, keys, 0.1),
        lambda q, kv: reference.cross_attention(q, kv, queries, keys, 0.1, keep=keep),
        [randn(50, 2, 32), randn(172, 2, 2, 32)],
        dtype,
    )


def test_8192_keys():
    """A CPU takes only a few of the queries; each still meets every key."""
    count = 8192 if REAL_GPU else 20
    queries, keys = Sequences(bounds([count]), count), Sequences(bounds([8192]), 8192)
    keep = mask(0.1, count, 8192, 1)
    assert_as_exact_as_pytorch(
        lambda q, kv: cross_attention(q, kv, queries, keys, 0.1),
        lambda q, kv: reference.cross_attention(q, kv, queries, keys, 0.1, keep=keep),
        [randn(count, 1, 64), randn(8192, 2, 1, 64)],
        torch.bfloat16,
    )


@pytest.mark.parametrize("length", [20, 140])
def test_scores_far_below_zero_stay_finite(length):
    """A padded key scores 0, which is then far above every real key."""
    qkv = randn(length, 3, 1, 64) + torch.tensor([6.0, -6.0, 0.0], device=DEVICE)[:, None, None]
    results = run(lambda x: attention(x, bounds([length]), length), [qkv], torch.float16)
    assert all(result.isfinite().all() for result in results)


def test_no_score_matrix_is_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        attention(randn(256, 3, 1, 16).half().requires_grad_(), bounds([256]), 256, 0.1)
    qkv_and_out, padded_rows = 256 * 4 * 16 * 2, 256 + 64
    assert sum(saved) <= qkv_and_out + padded_rows * (4 + 256 // 8) + 16


@pytest.mark.parametrize(("lengths", "tokens"), [([], 0), ([0, 0], 0), ([], 3), ([0], 3)])
def test_no_work(backend, lengths, tokens):
    out, grad = run(lambda qkv: attention(qkv, bounds(lengths), 0, 0.1), [randn(tokens, 3, 2, 16)], torch.float32)
    assert out.shape == (tokens, 2, 16) and not out.any() and not grad.any()


def test_a_low_max_seqlen_gives_nan_where_the_host_cannot_see_it(monkeypatch):
    monkeypatch.setattr(sequences, "readable_on_host", lambda tensor: False)
    for result in run(lambda qkv: attention(qkv, bounds([70, 9]), 10, 0.1), [randn(79, 3, 1, 16)], torch.float16):
        assert result[:70].isnan().all() and result[70:].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "cu_seqlens", "longest", "message"),
    [
        ((8, 3, 1, 16), [0, 8], 4, "max_seqlen is 4"),
        ((8, 3, 1, 16), [0, 9], 9, "at most the 8 tokens"),
        ((8, 3, 1, 16), [0, 5, 3], 8, "must rise"),
        ((8, 2, 1, 16), [0, 8], 8, "tokens, 3, heads, dim"),
        ((8, 3, 1, 256), [0, 8], 8, "up to 128"),
    ],
)
def test_bad_input_is_named(shape, cu_seqlens, longest, message):
    with pytest.raises(ValueError, match=message):
        attention(torch.zeros(shape), torch.tensor(cu_seqlens), longest)
