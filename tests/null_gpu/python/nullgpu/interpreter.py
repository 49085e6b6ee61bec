"""Runs a compiled kernel's source in Triton's interpreter, straight on the device's memory.

TRITON_INTERPRET would do away with the compiler and the launcher, so the interpreter is switched on for each launch.
"""

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import exact_bf16
import numpy as np
import triton
import triton.language as tl
from triton.language import core  # noqa: F401 (see interpreted_language)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

builder = interpreter.interpreter_builder
exact_bf16.install()


@functools.cache
def as_python(function: Callable) -> Callable:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def call_device_function(function: JITFunction, *args: object, **kwargs: object) -> object:
    return as_python(function.fn)(*args, **kwargs)


def bind_to_tensor(function: JITFunction, tensor: object, owner: type | None = None) -> Callable:
    """For methods like `x.sum()`, which the compiler binds by itself."""
    return function if tensor is None else types.MethodType(function, tensor)


@contextmanager
def interpreted_language() -> Iterator[None]:
    # It rewires the modules that it finds among the function's globals, here `tl` and `core`.
    patches = interpreter._patch_lang(as_python.__wrapped__)
    patches.set_attr(JITFunction, "__call__", call_device_function)
    patches.set_attr(JITFunction, "__get__", bind_to_tensor)
    # Triton 3.6 turns an array into an integer in a way that NumPy 2.4 refuses.
    patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    try:
        # A GPU overflows in silence, and masked lanes often do.
        with triton.knobs.runtime.scope(), np.errstate(all="ignore"):
            triton.knobs.runtime.interpret = True
            yield
    finally:
        patches.restore()


class Launch:
    """Holds addresses and numbers, and no tensor."""

    def __init__(self, kernel: JITFunction, grid: tuple[int, ...], arguments: dict) -> None:
        self.function, self.grid = kernel.fn, (*grid, 1, 1)[:3]
        constants = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
        # Converting a tensor descriptor already takes the interpreter's arithmetic.
        with interpreted_language():
            convert = interpreter._implicit_cvt
            self.arguments = {name: value if name in constants else convert(value) for name, value in arguments.items()}

    def run(self) -> None:
        body = as_python(self.function)
        with interpreted_language():
            builder.set_grid_dim(*self.grid)
            for program in itertools.product(*map(range, self.grid)):
                builder.set_grid_idx(*program)
                body(**self.arguments)
