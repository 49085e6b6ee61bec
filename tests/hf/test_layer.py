"""The stand-alone layer, and flash-attn as its attention."""

import importlib.machinery
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fastbert_kernels as ops
from fastbert_kernels.varlen_attention import flash as flash_attention
from fastbert_kernels.varlen_attention import reference
from tests import DEVICE, REAL_GPU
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


def torchs_stand_in(q, k, v, *arguments, scale):
    """The same for aten's _flash_attention_forward."""
    *arguments, is_causal, return_debug_mask = arguments
    assert q.shape[-1] % 8 == 0 and not (is_causal or return_debug_mask)
    return [stand_in(q * (scale * q.shape[-1] ** 0.5), torch.stack([k, v], 1), *arguments)]


@pytest.fixture(params=["package", "torch", "installed"])
def flash(request, monkeypatch):
    """Whether it is a stand-in. "installed" is whichever this GPU has."""
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setenv("FASTBERT_ATTENTION", "flash")
    stand_in.rates = []
    if request.param == "installed" and not REAL_GPU:
        pytest.skip("needs a real GPU")
    for name in ("flash_attn", "flash_attn_2_cuda") if request.param != "installed" else ():
        package = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        package.flash_attn_varlen_kvpacked_func = stand_in
        monkeypatch.setitem(sys.modules, name, package if request.param == "package" else None)
        monkeypatch.setattr(flash_attention, "private", lambda _: torchs_stand_in)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    flash_attention.implementation.cache_clear()
    yield request.param != "installed"
    flash_attention.implementation.cache_clear()


@pytest.mark.parametrize(
    ("flash", "name"), [("package", "flash-attn package"), ("torch", "torch's own")], indirect=["flash"]
)
def test_it_says_once_which_flash_attention_runs(flash, name, caplog):
    qkv = randn(4, 3, 2, 12).half().requires_grad_()
    for _ in range(2):
        torch.testing.assert_close(
            *(op(qkv, bounds([4]), 4) for op in (ops.attention, reference.attention)), atol=3e-3, rtol=0
        )
    assert caplog.text.count(name) == 1


@pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="starts a null GPU of its own")
def test_torchs_own_flash_attention_takes_the_call():
    """The real operator checks its arguments, forward and backward. It computes no values on the null GPU."""
    script = """
import torch, fastbert_kernels
layer, x = fastbert_kernels.EncoderLayer(52, 2).cuda().bfloat16(), torch.zeros(9, 52).cuda().bfloat16()
layer(x, torch.tensor([0, 3, 8]).cuda(), 5).sum().backward()
print(layer.attention.in_weight.grad.shape)
"""
    null_gpu = [sys.executable, Path(__file__).parents[1] / "null_gpu/run.py", "--zeros", "--no-compile"]
    command = ["env", "FASTBERT_BACKEND=auto", "FASTBERT_ATTENTION=flash", *null_gpu, sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "[156, 52]" in done.stdout and "torch's own copy" in done.stderr, done.stderr[-2000:]


def test_flash_attention(flash):
    sequences = ops.Sequences(bounds([9, 0, 20]).long(), 20)
    functions = (lambda qkv, op=op: op(qkv, *sequences) for op in (ops.attention, reference.attention))
    assert_as_exact_as_pytorch(*functions, [randn(32, 3, 2, 16)], torch.bfloat16)
    keys, rows = ops.Sequences(bounds([0, 0, 0]), 0), [randn(29, 2, 16), randn(0, 2, 2, 16)]
    assert not any(x.any() for x in run(lambda *x: ops.cross_attention(*x, sequences, keys), rows, torch.float16))
    assert stand_in.rates == [0.0] * flash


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
    assert stand_in.rates == [0.25, 0.0] * flash


@pytest.mark.parametrize("flash", ["torch"], indirect=True)
def test_flash_never_falls_back(flash, monkeypatch):
    arguments = (randn(4, 3, 2, 16), bounds([4]), 4)
    with pytest.raises(TypeError, match="FlashAttention takes bf16 or fp16"):
        ops.attention(*arguments)
    monkeypatch.setattr(flash_attention, "private", lambda _: None)
    flash_attention.implementation.cache_clear()
    with pytest.raises(ImportError, match="needs the flash-attn package"):
        ops.attention(*arguments)
