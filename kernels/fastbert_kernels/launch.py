"""The one way that a kernel is launched, and every private name of torch and Triton that fastbert uses.

A private name is looked up only when it is wanted, and only in the releases that were tested. Otherwise there is a
public way, which is slower and right.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastbert_kernels.language import release, triton

TESTED_TORCH, TESTED_TRITON = ((2, 11), (2, 14)), ((3, 6), (3, 9))
PRIVATE_NAMES = {
    # They spare the host a third of a launch. Otherwise every launch goes Triton's own way.
    "current device": "_C._cuda_getDevice",
    "current stream": "_C._cuda_getCurrentRawStream",
    # One launch for many tensors. Otherwise there is one for each.
    "copy each": "_foreach_copy_",
    "add each": "_foreach_add_",
    # Several times as fast on a CPU. Otherwise LAMB's code runs, with no trust ratio.
    "fused AdamW": "_fused_adamw_",
    # Keeps the device busy while the host queues work to be timed. Otherwise a time includes the host's.
    "spin": "cuda._sleep",
    # After a failed capture. Otherwise the allocator keeps that graph's pool.
    "leave pool": "_C._cuda_endAllocateToPool",
    # Only this form of torch's FlashAttention-2 takes both ragged rows and dropout. Otherwise the package is needed.
    "flash attention": "ops.aten._flash_attention_forward",
}


@functools.cache
def private(purpose: str) -> Any:
    """torch's private function for it, or None."""
    if not TESTED_TORCH[0] <= release(torch) <= TESTED_TORCH[1]:
        return None
    try:
        return attrgetter(PRIVATE_NAMES[purpose])(torch)
    except AttributeError:
        return None


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor], add: bool = False) -> None:
    if at_once := private("add each" if add else "copy each"):
        return at_once(targets, sources)
    for target, source in zip(targets, sources, strict=True):
        target.add_(source) if add else target.copy_(source)


def is_traced(tensor: Tensor) -> bool:
    """Whether it is one of torch.compile's fake tensors, which have no memory, and may have symbolic sizes."""
    return type(tensor) is not Tensor and tensor.untyped_storage().device.type == "meta"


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
        elif kind is Tensor or kind is Parameter or isinstance(argument, Tensor):
            found.append((argument.dtype, "misaligned") if argument.data_ptr() & 15 else argument.dtype)
        elif isinstance(argument, numbers.Real):
            found += specialization([_plain(argument)])
        else:
            found.append((argument.base.dtype, *argument.block_shape))
    return found


def _plain(value: Any) -> Any:
    """Triton takes Python's numbers, and not NumPy's."""
    return value.item() if isinstance(value, numbers.Real) and hasattr(value, "item") else value


@functools.cache
def _device_and_stream() -> tuple[Callable[[], int], Callable[[int], int] | None]:
    """What gives the current ones. With nothing for the stream, no kernel is kept.

    `specialization`, and the order of a launcher's arguments, are copies of what the tested releases of Triton do.
    """
    tested = TESTED_TRITON[0] <= release(triton) <= TESTED_TRITON[1]
    return private("current device") or torch.cuda.current_device, private("current stream") if tested else None


def _is_watched(kernel: Any) -> bool:
    """Sanitizers replace `run`, and profilers add hooks or set their own. They must see every launch."""
    enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    return bool(hooked) or type(kernel).run.__globals__ is not vars(triton.runtime.jit)


_kept_kernels: dict[tuple[Any, ...], tuple[Callable[..., None], Any, Any, list[Any]]] = {}


def launch(kernel: Any, grid: tuple[Any, ...], /, *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one.

    Constants go by keyword, and nothing else does. Fake tensors skip the launch, so each launcher is also its own
    shape function for torch.compile.
    """
    first = arguments[0]
    if is_traced(first) or 0 in grid:
        return
    device, key = first.get_device(), None
    if device >= 0:
        current_device, current_stream = _device_and_stream()
        if device != current_device():
            with torch.cuda.device(device):
                return launch(kernel, grid, *arguments, **options)
        if current_stream and not _is_watched(kernel):
            key = (kernel.fn, device, *options, *options.values(), *specialization(arguments))
            if kept := _kept_kernels.get(key):
                (run, function, metadata, constants), (x, y, z) = kept, (*grid, 1, 1)[:3]
                stream = current_stream(device)
                return run(x, y, z, stream, function, metadata, None, None, None, *arguments, *constants)
    options = {name: _plain(value) for name, value in options.items()}
    compiled = kernel[tuple(map(_plain, grid))](*map(_plain, arguments), enable_fp_fusion=True, **options)
    if key and all(parameter.is_constexpr == (parameter.num >= len(arguments)) for parameter in kernel.params):
        constants = [options.get(entry.name, entry.default) for entry in kernel.params[len(arguments) :]]
        _kept_kernels[key] = compiled.run, compiled.function, compiled.packed_metadata, constants
