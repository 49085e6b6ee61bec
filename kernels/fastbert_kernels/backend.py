"""Triton or PyTorch, decided in one place."""

import logging
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels.language import HAS_TRITON

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
log = logging.getLogger(__name__)


def choice(variable: str, *allowed: str) -> str:
    """The value of an environment variable, or the first allowed value if it is unset."""
    value = os.environ.get(variable) or allowed[0]
    if value not in allowed:
        raise ValueError(f"{variable} is {value!r}: choose from {', '.join(allowed)}")
    return value


def from_ampere_on(device: torch.device) -> bool:
    """Older cards have no bf16, and too little shared memory for the kernels' tiles."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


_suited: dict[torch.device, bool] = {}


def _kernels_suit(device: torch.device) -> bool:
    """Kept in a plain dict, which torch.compile can trace. An older card is mentioned once."""
    if device not in _suited:
        _suited[device] = from_ampere_on(device)
        if not _suited[device] and os.environ.get("RANK", "0") == "0" and not torch.compiler.is_compiling():
            card = torch.cuda.get_device_name(device)
            log.warning("fastbert: %s is older than Ampere, so it runs PyTorch's operators and not the kernels", card)
    return _suited[device]


def backend_for(device: torch.device) -> str:
    backend = choice("FASTBERT_BACKEND", "auto", "torch", "triton")
    if backend == "torch" or (backend == "auto" and not (device.type == "cuda" and _kernels_suit(device))):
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
    # Dynamo in torch 2.11 cannot trace `is_autocast_available`.
    available = device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)
    return torch.get_autocast_dtype(device) if available and torch.is_autocast_enabled(device) else tensor.dtype


def readable_on_host(tensor: Tensor) -> bool:
    """Whether values can be checked without stalling a GPU or breaking a trace."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def ceil_div(count: Any, size: int) -> int:
    return (count + size - 1) // size


def power_of_two(count: int) -> int:
    """The smallest power of two that holds `count`."""
    return 1 << (int(count) - 1).bit_length()
