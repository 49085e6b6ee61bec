import pytest
import torch

from fastbert_kernels import Sequences, attention, cross_attention, sequences
from fastbert_kernels.varlen_attention import reference
from tests import DEVICE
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


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_short_and_long_sequences_with_slack(dtype, rate):
    check([70, 0, 1, 33] if dtype == torch.float32 else [150, 0, 1, 70], 2, 64, rate, dtype, slack=5)


def test_lengths_at_the_edges_of_tiles():
    check([31, 32, 63, 64, 65, 127, 128, 129], 1, 64, 0.3, torch.float16)


@pytest.mark.parametrize("dim", [8, 26, 80, 128])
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
    """The interpreter takes only a few of the queries; each still meets every key."""
    count = 8192 if DEVICE.type == "cuda" else 20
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
