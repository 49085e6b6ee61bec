"""Triton or PyTorch, decided in one place, and the one way that a kernel is launched."""

import functools
import logging
import os
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fastbert_kernels.language import HAS_TRITON, triton

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
log = logging.getLogger(__name__)


def choice(variable: str, *allowed: str) -> str:
    """The value of an environment variable, or the first allowed value if it is unset."""
    value = os.environ.get(variable) or allowed[0]
    if value not in allowed:
        raise ValueError(f"{variable} is {value!r}: choose from {', '.join(allowed)}")
    return value


@functools.cache
def from_ampere_on(device: torch.device) -> bool:
    """Older cards have no bf16, and too little shared memory for the kernels' tiles."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def _kernels_suit(device: torch.device) -> bool:
    """Cached, so that an older card is mentioned once."""
    if device.type == "cuda" and not from_ampere_on(device) and os.environ.get("RANK", "0") == "0":
        card = torch.cuda.get_device_name(device)
        log.warning("fastbert: %s is older than Ampere, so it runs PyTorch's operators and not the kernels", card)
    return from_ampere_on(device)


def backend_for(device: torch.device) -> str:
    backend = choice("FASTBERT_BACKEND", "auto", "torch", "triton")
    if backend == "torch" or (backend == "auto" and not _kernels_suit(device)):
        return "torch"
    if HAS_TRITON:
        return "triton"
    if backend == "triton":
        raise ImportError("FASTBERT_BACKEND is 'triton', but Triton is not installed")
    warnings.warn("fastbert: Triton is not installed, so the GPU runs the slower PyTorch references", stacklevel=1)
    return "torch"


def use_triton(tensor: Tensor) -> bool:
    if backend_for(tensor.device) == "torch":
        return False
    if tensor.dtype not in KERNEL_DTYPES:
        raise TypeError(f"the Triton kernels take bf16, fp16 or fp32, not {tensor.dtype}: set FASTBERT_BACKEND=torch")
    return True


def dot_precision(dtype: torch.dtype) -> str:
    """Triton multiplies fp32 in TF32 unless told otherwise; follow torch's setting."""
    return "ieee" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matmul with this operand runs in."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    autocast = (device == "cuda" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else tensor.dtype


def readable_on_host(tensor: Tensor) -> bool:
    """Whether values can be checked without stalling a GPU or breaking a trace."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def ceil_div(count: Any, size: int) -> int:
    return (count + size - 1) // size


def power_of_two(count: int) -> int:
    """The smallest power of two that holds `count`."""
    return 1 << (int(count) - 1).bit_length()


_compiled_kernels: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, grid: tuple[Any, ...], /, *arguments: Any, **options: Any) -> Any:
    """Run `kernel` on the device of its first argument, which need not be the current one.

    Fake tensors skip the launch, so each launcher is also its own shape function for torch.compile. Returns the
    compiled kernel, if there is one.
    """
    first = arguments[0]
    if type(first) is FakeTensor or 0 in grid:
        return None
    device = first.get_device()
    if device >= 0 and device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, grid, *arguments, **options)
    if device < 0 or _is_watched(kernel):
        return kernel[grid](*arguments, enable_fp_fusion=True, **options)
    # Most of Triton's time on the host goes on what never changes between launches. Only its binder is needed, which
    # tells what the compiled code is specialized on.
    named, specialization, rest = kernel.device_caches[device][-1](*arguments, **options)
    key = (kernel.fn, device, *specialization, *rest.items())
    if (compiled := _compiled_kernels.get(key)) is None:
        return _compiled_kernels.setdefault(key, kernel[grid](*arguments, enable_fp_fusion=True, **options))
    stream, (x, y, z) = torch._C._cuda_getCurrentRawStream(device), (*grid, 1, 1)[:3]
    compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *named.values())
    return compiled


def _is_watched(kernel: Any) -> bool:
    """The interpreter and sanitizers replace `run`, and profilers add hooks. They must see every launch."""
    hooks = triton.knobs.runtime.launch_enter_hook
    return type(kernel).run.__globals__ is not triton.runtime.jit.__dict__ or bool(getattr(hooks, "calls", hooks))
