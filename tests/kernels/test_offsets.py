"""Rows that lie beyond 2^31 values. Only the pages that the last programs touch are ever backed by memory."""

import os
import sys

import pytest
import torch
from triton.runtime import interpreter

from fastbert_kernels import Sequences, add_layer_norm, attention
from fastbert_kernels.launch import launch
from fastbert_kernels.linear import kernels
from fastbert_kernels.sequences import AttentionLayout
from fastbert_kernels.varlen_attention.launch import Attention
from tests import DEVICE
from tests.kernels.compare import bounds, randn, run

# The null GPU backs all of them, and runs every program.
pytestmark = pytest.mark.skipif(
    "nullgpu" in sys.modules and int(os.environ.get("NULLGPU_HOST_MIB", 0)) < 16_000,
    reason="takes minutes on the null GPU, and NULLGPU_HOST_MIB=16000",
)


def ending_in(tail):
    rows = (1 << 31) // tail[0].numel() + len(tail)
    whole = torch.empty((rows, *tail.shape[1:]), dtype=tail.dtype, device=DEVICE)
    whole[-len(tail) :] = tail
    return whole


@pytest.fixture
def last_program_only(monkeypatch):
    """A GPU runs them all."""
    run_all, program_id = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder.create_get_program_id

    def run_last(self, *args, grid, **kwargs):
        def shifted(builder, axis):
            handle = program_id(builder, axis)
            handle.data += grid[0] - 1
            return handle

        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_get_program_id", shifted)
        return run_all(self, *args, grid=(1,), **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", run_last)


def test_attention():
    qkv = randn(140, 3, 1, 64).half()
    out, grad_qkv = run(lambda x: attention(x, bounds([140]), 140), [qkv], torch.float16)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    whole = ending_in(qkv)
    last = Sequences(bounds([140]) + len(whole) - 140, 140)
    launches = Attention(whole, None, AttentionLayout.of(last), 0.0)
    far_out, *saved = launches.forward(None, True)
    far_grad = torch.empty_like(far_out)
    far_grad[-140:] = grad
    assert torch.equal(far_out[-140:], out)
    assert torch.equal(launches.backward(far_grad, far_out, *saved)[0][-140:], grad_qkv)


def test_layer_norm(last_program_only):
    x, norm = randn(2, 1024).half(), randn(2, 1024).half()
    assert torch.equal(add_layer_norm(ending_in(x), None, *norm)[-2:], add_layer_norm(x, None, *norm))


def test_gelu(last_program_only):
    pre = ending_in(randn(2, 1024).half())
    out = torch.empty_like(pre)
    launch(kernels.gelu_forward_kernel, (len(pre) // 2,), pre, out, len(pre), WIDTH=1024, ROWS=2, COLUMNS=1024)
    torch.testing.assert_close(out[-2:], torch.nn.functional.gelu(pre[-2:]))
