"""Triton or PyTorch, decided in one place, and the one way that a kernel is launched."""

import logging
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from fastbert_kernels.language import HAS_TRITON, triton

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
log = logging.getLogger(__name__)


def choice(variable: str, *allowed: str) -> str:
    """The value of an environment variable, or the first allowed value if it is unset."""
    # It is read for each layer, and `os.environ.get` would raise and catch two exceptions whenever it is unset.
    stored = os.environ._data.get(variable.encode() if os.name == "posix" else variable)  # type: ignore[attr-defined]
    value = os.fsdecode(stored) if stored else allowed[0]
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
    # torch 2.11 cannot compile the question.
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


def specialization(arguments: Sequence[Any]) -> list[Any]:
    """All that Triton compiles into a kernel from its run-time arguments. Its own binder takes twice as long."""
    found: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is int:
            # Whether it is 1, a multiple of 16, or beyond 32 bits.
            found.append(1 if argument == 1 else (argument >> 31) * 4 + (0 if argument & 15 else 2))
        elif argument is None or kind is float or kind is bool:
            found.append(kind)
        elif kind is Tensor or isinstance(argument, Tensor):
            found.append((argument.dtype, "misaligned") if argument.data_ptr() & 15 else argument.dtype)
        else:
            found.append((argument.base.dtype, *argument.block_shape))
    return found


_kept_kernels: dict[tuple[Any, ...], tuple[Any, ...]] = {}
_RUNTIME, _TRITONS_OWN = (triton.knobs.runtime, vars(triton.runtime.jit)) if HAS_TRITON else (None, None)


def launch(kernel: Any, grid: tuple[Any, ...], /, *arguments: Any, **options: Any) -> Any:
    """Run `kernel` on the device of its first argument, which need not be the current one.

    Constants go by keyword, and nothing else does. Fake tensors skip the launch, so each launcher is also its own
    shape function for torch.compile. If the kernel had been kept, returns its launcher and what that takes before
    and after the arguments.
    """
    first = arguments[0]
    if has_torch_function_unary(first):
        # This is how a tape hears of it.
        return handle_torch_function(launch, (first,), kernel, grid, *arguments, **options)
    if type(first) is FakeTensor or 0 in grid:
        return None
    device = first.get_device()
    if device >= 0 and device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, grid, *arguments, **options)
    # The interpreter and sanitizers replace `run`, and profilers add hooks. They must see every launch.
    if device < 0 or type(kernel).run.__globals__ is not _TRITONS_OWN or _RUNTIME.launch_enter_hook.calls:  # type: ignore[union-attr]
        kernel[grid](*arguments, enable_fp_fusion=True, **options)
        return None
    key = (kernel.fn, device, *options, *options.values(), *specialization(arguments))
    if (kept := _kept_kernels.get(key)) is None:
        compiled = kernel[grid](*arguments, enable_fp_fusion=True, **options)
        if all(parameter.is_constexpr == (parameter.num >= len(arguments)) for parameter in kernel.params):
            constants = [options.get(entry.name, entry.default) for entry in kernel.params[len(arguments) :]]
            _kept_kernels[key] = compiled.run, compiled.function, compiled.packed_metadata, constants
        return None
    (run, function, metadata, constants), (x, y, z) = kept, (*grid, 1, 1)[:3]
    before = (x, y, z, torch._C._cuda_getCurrentRawStream(device), function, metadata, None, None, None)
    run(*before, *arguments, *constants)
    return run, before, constants
