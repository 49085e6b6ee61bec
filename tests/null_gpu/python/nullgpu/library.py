"""The C library, as Python sees it."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

VALUES, ZEROS, RACES, COMPILE = (
    os.environ.get(f"NULLGPU_{name}") == "1" for name in ("VALUES", "ZEROS", "RACES", "COMPILE")
)

library = ctypes.PyDLL(None)
if not hasattr(library, "nullgpu_launch"):
    raise ImportError("the null GPU is not loaded: start this program with tests/null_gpu/run.py")


def _function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library))


launch = _function("nullgpu_launch", ctypes.c_int, ctypes.c_void_p)
is_allocated = _function("nullgpu_is_allocated", ctypes.c_bool, ctypes.c_void_p)
is_captured = _function("nullgpu_is_captured", ctypes.c_bool, ctypes.c_void_p)
error_text = _function("cudaGetErrorString", ctypes.c_char_p, ctypes.c_int)
_set_computed_in_python = _function("nullgpu_set_computed_in_python", ctypes.c_bool, ctypes.c_bool)


def counter(name: str) -> int:
    return ctypes.c_long.in_dll(library, f"nullgpu_{name}").value


def set_callback(name: str, callback) -> None:
    """The caller must keep `callback` alive."""
    ctypes.c_void_p.in_dll(library, f"nullgpu_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value


@contextmanager
def computed_in_python() -> Iterator[None]:
    """Promises values for this thread's launches. With --values, any launch outside such a block is refused."""
    before = _set_computed_in_python(True)
    try:
        yield
    finally:
        _set_computed_in_python(before)
