"""Gives the null GPU's Triton kernels their values from their PTX, and from the bytes that the launcher packed."""

import atexit
import ctypes
import functools
import threading
from typing import Any

from triton.compiler import CompiledKernel

from nullgpu import counts, executor, library
from nullgpu.executor import Extent, Fault, Kernel

_loaded: dict[int, Kernel] = {}
_heard = threading.local()
_one_at_a_time = threading.Lock()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
def _hear_launch(function: int, sizes: Any, arguments: Any) -> None:
    """Called inside the driver, where nothing can be raised. The launch is run once the launcher has returned."""
    kernel, packed = _loaded[function], bytearray()
    for index, parameter in enumerate(kernel.program.parameters):
        packed += bytes(parameter.offset - len(packed)) + ctypes.string_at(arguments[index], parameter.size)
    _heard.launch = kernel, sizes[:5], packed


def extent_of(name: str, tensor: Any) -> Extent:
    # torch wraps the inputs of its own Triton kernels.
    tensor = getattr(tensor, "_tensor", tensor)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Extent(name, tensor.data_ptr(), span * tensor.element_size() if tensor.numel() else 0, tensor.element_size())


def tag_addresses(kernel: Kernel, packed: bytearray, extents: list[Extent]) -> None:
    """Numbers each pointer in its top bits, so that all that is derived from it is held to its own tensor."""
    offsets = [parameter.offset for parameter in kernel.program.parameters if parameter.holds_address]
    addresses = [int.from_bytes(packed[offset : offset + 8], "little") for offset in offsets]
    if addresses[: len(extents)] != [extent.start for extent in extents]:
        raise Fault(f"PTX executor: {kernel.program.name} did not get the addresses of its tensors")
    for number, offset in enumerate(offsets[: len(extents)], 1):
        packed[offset + 6 : offset + 8] = number.to_bytes(2, "little")


def compute(grid: tuple, tensors: list[tuple[str, Any]]) -> None:
    from nullgpu import graphs

    if 0 in grid:
        return
    kernel, sizes, packed = vars(_heard).pop("launch")
    extents = [extent_of(name, tensor) for name, tensor in tensors]
    tag_addresses(kernel, packed, extents)

    def work() -> None:
        with _one_at_a_time:
            kernel.run(sizes, bytes(packed), extents)

    if recording := graphs.recording():
        recording.add(work, [extent.start for extent in extents])
    else:
        work()


def install() -> None:
    load = CompiledKernel._init_handles

    @functools.wraps(load)
    def load_with_ptx(compiled: CompiledKernel) -> None:
        load(compiled)
        if compiled.function not in _loaded:
            _loaded[compiled.function] = Kernel(compiled.asm["ptx"])

    CompiledKernel._init_handles = load_with_ptx
    library.set_callback("hear_launch", _hear_launch)
    if executor.COUNTS_FILE:
        atexit.register(counts.append_to, executor.COUNTS_FILE, _loaded.values())
