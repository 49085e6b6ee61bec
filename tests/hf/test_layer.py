"""The stand-alone layer, and flash-attn as its attention."""

import importlib.util
import sys
import types

import pytest
import torch
from torch import nn

import fastbert_kernels as ops
from fastbert_kernels.varlen_attention import reference
from tests import DEVICE
from tests.kernels.compare import assert_as_exact_as_pytorch, bounds, randn, run


def test_the_layer_is_pytorchs(backend):
    theirs = nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", 1e-12, device=DEVICE)
    ours = ops.EncoderLayer(32, 2, 48).to(DEVICE).eval()
    parts = nn.ModuleList([theirs.self_attn, theirs.norm1, theirs.linear1, theirs.linear2, theirs.norm2])
    for our, their in zip(ours.parameters(), parts.parameters(), strict=True):
        our.data.copy_(their.data.normal_(std=0.3))
    x, grad = randn(12, 32).requires_grad_(), randn(12, 32)
    found, expected = ours(x, bounds([5, 7]), 7), torch.cat([theirs(rows) for rows in x.split([5, 7])])
    torch.testing.assert_close(found, expected)
    grads = (torch.autograd.grad(y, [x, *m.parameters()], grad) for y, m in ((found, ours), (expected, parts)))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("off", ["dropout_p", "attention_dropout_p"])
def test_the_layer_drops_out_in_training(off):
    layer, x = ops.EncoderLayer(32, 2, **{off: 0.0}), torch.randn(6, 32)
    assert not torch.equal(*(layer(x, torch.tensor([0, 6]), 6) for _ in range(2)))


def test_the_layer_compiles_whole(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    layer, inputs = ops.EncoderLayer(32, 2).to(DEVICE).eval(), (randn(6, 32), bounds([2, 4]), 4)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs))


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="32 cannot be split into 5 heads"):
        ops.EncoderLayer(32, 5)


def unwritten_slack(rows, count):
    """As flash-attn leaves the gradient of rows after the last sequence."""
    rows = rows.clone()
    rows.register_hook(lambda grad: torch.cat([grad[:count], grad[count:] * torch.nan]))
    return rows


def stand_in(q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, *, deterministic=False):
    """The arguments and demands of flash_attn_varlen_kvpacked_func in flash-attn 2.8, around the reference."""
    stand_in.rates.append(dropout_p)
    assert (
        q.dtype == kv.dtype in (torch.float16, torch.bfloat16)
        and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    )
    queries, keys = ops.Sequences(cu_seqlens_q, max_seqlen_q), ops.Sequences(cu_seqlens_k, max_seqlen_k)
    queries.check(q), keys.check(kv)
    rows = unwritten_slack(q, cu_seqlens_q[-1]), unwritten_slack(kv, cu_seqlens_k[-1])
    out = reference.cross_attention(*rows, queries, keys, dropout_p)
    return torch.cat([out[: cu_seqlens_q[-1]], torch.full_like(out[cu_seqlens_q[-1] :], torch.nan)])


@pytest.fixture(params=["stand-in", "installed"])
def flash(request, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setenv("FASTBERT_ATTENTION", "flash")
    stand_in.rates = []
    if request.param == "stand-in":
        monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_kvpacked_func=stand_in))
    elif DEVICE.type != "cuda" or not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs a GPU and flash-attn")
    return request.param


def test_flash_attention(flash):
    sequences = ops.Sequences(bounds([9, 0, 20]).long(), 20)
    functions = (lambda qkv, op=op: op(qkv, *sequences) for op in (ops.attention, reference.attention))
    assert_as_exact_as_pytorch(*functions, [randn(32, 3, 2, 16)], torch.bfloat16)
    keys, rows = ops.Sequences(bounds([0, 0, 0]), 0), [randn(29, 2, 16), randn(0, 2, 2, 16)]
    assert not any(x.any() for x in run(lambda *x: ops.cross_attention(*x, sequences, keys), rows, torch.float16))
    assert stand_in.rates == [0.0] * (flash == "stand-in")


def test_flash_in_the_layer(flash, monkeypatch):
    layer, inputs = ops.EncoderLayer(32, 2, attention_dropout_p=0.25).to(DEVICE), (bounds([9, 20]), 20)

    def on(backend):
        def function(x):
            monkeypatch.setenv("FASTBERT_BACKEND", backend)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=x.dtype == torch.float32):
                return layer.to(x.dtype)(x, *inputs)

        return function

    on("triton")(x := randn(29, 32))
    layer.eval()
    assert_as_exact_as_pytorch(on("triton"), on("torch"), [x], torch.float32)
    assert stand_in.rates == [0.25, 0.0] * (flash == "stand-in")


@pytest.mark.parametrize("flash", ["stand-in"], indirect=True)
def test_flash_never_falls_back(flash, monkeypatch):
    arguments = (randn(4, 3, 2, 16), bounds([4]), 4)
    with pytest.raises(TypeError, match="flash-attn takes bf16 or fp16"):
        ops.attention(*arguments)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(ImportError, match="pip install flash-attn"):
        ops.attention(*arguments)
