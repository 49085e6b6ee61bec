"""Kept kernels, and the public way that a release takes if it was not tested or lacks a name."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import fastbert_kernels as ops
from fastbert_kernels import launch
from tests import DEVICE
from tests.kernels.compare import bounds, randn, run


@triton.jit
def _scale(X, Out, count, FACTOR: tl.constexpr):
    at = tl.arange(0, 32)
    tl.store(Out + at, tl.load(X + at, mask=at < count) * FACTOR, mask=at < count)


@pytest.mark.gpu
def test_a_kept_kernel_is_the_one_that_triton_would_pick(monkeypatch):
    x, cases = randn(40), []
    for source in (x, x[1:], x.half()):
        cases += [((source, source.clone(), count), {"FACTOR": 2}) for count in (1, 16, 17)]
    cases += [(cases[0][0], {"FACTOR": 3}), (cases[0][0], {"FACTOR": 2, "num_warps": 2})]
    expected = [_scale[(1,)](*arguments, enable_fp_fusion=True, **options).run for arguments, options in cases]
    for arguments, options in cases:
        launch.launch(_scale, (1,), *arguments, **options)
    monkeypatch.setattr(_scale, "pre_run_hooks", [lambda *_, **__: pytest.fail("it went through Triton's `run`")])
    monkeypatch.setattr(type(expected[0]), "__call__", lambda launcher, *_: ran.append(launcher))
    ran = []
    for arguments, options in cases:
        launch.launch(_scale, (1,), *arguments, **options)
    assert ran == expected and len(set(ran)) == len(cases)


def test_arguments_that_triton_tells_apart_never_share_a_kept_kernel():
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.tools.tensor_descriptor import TensorDescriptor

    x = torch.empty(64, 64)
    numbers = [sign * ((1 << bits) + step) for bits in range(63) for step in (-16, -1, 0, 1, 16) for sign in (1, -1)]
    tensors = [whole.flatten()[start:] for whole in (x, x.half(), x.int()) for start in range(9)]
    descriptors = [TensorDescriptor.from_tensor(y, [size, 16]) for y in (x, x.half()) for size in (16, 32)]
    kinds = {}
    for argument in [*numbers, *tensors, *descriptors, torch.nn.Parameter(x), None, True, False, 0.0, 1.0, 16.0]:
        tritons = native_specialize_impl(CUDABackend, argument, False, True, True)
        assert kinds.setdefault(*launch.specialization([argument]), tritons) == tritons, argument


@pytest.fixture(params=["tested", "newer torch", "newer Triton", "names gone"])
def release(request, monkeypatch):
    def forget():
        launch.private.cache_clear(), launch._device_and_stream.cache_clear()

    if request.param == "names gone":
        monkeypatch.setattr(launch, "PRIVATE_NAMES", dict.fromkeys(launch.PRIVATE_NAMES, "_C._gone"))
    elif request.param != "tested":
        monkeypatch.setattr(launch, f"TESTED_{request.param.split()[1].upper()}", ((0, 0), (1, 0)))
    forget()
    yield request.param
    forget()


@pytest.mark.gpu
def test_only_a_tested_release_keeps_kernels(release, monkeypatch):
    x, through_triton = randn(32), []
    launch.launch(_scale, (1,), x, x.clone(), 32, FACTOR=2)
    monkeypatch.setattr(_scale, "pre_run_hooks", [lambda *_, **__: through_triton.append(1)])
    launch.launch(_scale, (1,), x, out := x.clone(), 32, FACTOR=2)
    assert torch.equal(out, 2 * x) and bool(through_triton) == (release != "tested")


@pytest.mark.gpu
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_tritons_hooks_see_every_launch(release, hook):
    x, seen, hooks = randn(32), [], getattr(triton.knobs.runtime, hook)
    launch.launch(_scale, (1,), x, x.clone(), 32, FACTOR=2)
    hooks.add(seen.append)
    try:
        launch.launch(_scale, (1,), x, x.clone(), 32, FACTOR=2)
    finally:
        hooks.remove(seen.append)
    assert len(seen) == 1


def test_numpys_scalars_are_numbers(release):
    def results(real, integer):
        def function(x, weight, bias):
            x = ops.add_layer_norm(x, None, weight, bias, eps=real(2.0**-10), dropout_p=real(0.25))
            return ops.attention(x.view(7, 3, 1, 16), bounds([7]), integer(7), real(0.5))

        return run(function, inputs, torch.float16)

    inputs = [randn(7, 48), *randn(2, 48)]
    # NumPy's go first and last, so that they meet both a new kernel and a kept one.
    first, *others = (results(*kinds) for kinds in [(np.float64, np.int64), (float, int), (np.float32, np.int32)])
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


def test_a_layer_under_autocast_gives_the_same_bits_either_way(release, monkeypatch):
    layer, x = ops.EncoderLayer(32, 2).to(DEVICE), randn(6, 32)

    def function(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return layer(x, bounds([2, 4]), 4)

    found = run(function, [x], torch.float32)
    monkeypatch.undo()
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    launch.private.cache_clear(), launch._device_and_stream.cache_clear()
    torch.testing.assert_close(found, run(function, [x], torch.float32), rtol=0, atol=0)


def test_importing_reads_no_private_name():
    script = """
import torch, transformers.modeling_utils
del torch._C._dynamo.guards.TensorGuards, torch._C._ExcludeDispatchKeyGuard, torch._subclasses.FakeTensor
del torch._foreach_copy_, torch._fused_adamw_, torch.cuda._sleep
import fastbert_kernels, fastbert.train.engine
fastbert_kernels.EncoderLayer(8, 1)(torch.ones(2, 8), torch.tensor([0, 2]), 2).sum().backward()
"""
    subprocess.run(["env", "FASTBERT_BACKEND=torch", sys.executable, "-c", script], check=True)
