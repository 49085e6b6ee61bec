import math

import pytest
import torch

BAND = 256


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def guarded(monkeypatch):
    """Every output starts as NaN between guard bands, so a missed or a stray store shows."""
    buffers, plain_new_empty = [], torch.Tensor.new_empty

    def new_empty(like, *sizes, dtype=None, **interpreter_options):
        if interpreter_options:
            return plain_new_empty(like, *sizes, **interpreter_options)
        shape, dtype = sizes if isinstance(sizes[0], int) else sizes[0], dtype or like.dtype
        buffer = like.new_full((math.prod(shape) + 2 * BAND,), 85, dtype=dtype)
        buffers.append(buffer)
        inside = buffer[BAND:-BAND].fill_(math.nan if dtype.is_floating_point else -86)
        return inside.view(shape).data

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(torch, "empty_like", lambda like, dtype=None: new_empty(like, like.shape, dtype=dtype))
    yield
    assert all((buffer[:BAND] == 85).all() and (buffer[-BAND:] == 85).all() for buffer in buffers)
