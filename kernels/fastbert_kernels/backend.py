"""Triton or PyTorch, decided in one place, and the one way that a kernel is launched."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fastbert_kernels.language import HAS_TRITON

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def choice(variable: str, *allowed: str) -> str:
    """The value of an environment variable, or the first allowed value if it is unset."""
    value = os.environ.get(variable) or allowed[0]
    if value not in allowed:
        raise ValueError(f"{variable} is {value!r}: choose from {', '.join(allowed)}")
    return value


def backend_for(device: torch.device) -> str:
    backend = choice("FASTBERT_BACKEND", "auto", "torch", "triton")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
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
    device = tensor.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else tensor.dtype


def readable_on_host(tensor: Tensor) -> bool:
    """Whether values can be checked without stalling a GPU or breaking a trace."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def ceil_div(count: Any, size: int) -> int:
    return (count + size - 1) // size


def power_of_two(count: int) -> int:
    """The smallest power of two that holds `count`."""
    return 1 << (int(count) - 1).bit_length()


def launch(kernel: Any, grid: tuple[Any, ...], /, *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one.

    Fake tensors skip the launch, so each launcher is also its own shape function for torch.compile.
    """
    first = arguments[0]
    if isinstance(first, FakeTensor) or 0 in grid:
        return
    with torch.cuda.device(first.device.index if first.is_cuda else -1):
        kernel[grid](*arguments, enable_fp_fusion=True, **options)
