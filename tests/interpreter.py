"""Makes Triton's interpreter quicker, and exact in bf16, whose bits it would compute on as integers and truncate."""

import dataclasses
from collections.abc import Callable

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder


def widened(handle: TensorHandle) -> TensorHandle:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle(np.left_shift(handle.data, 16, dtype=np.uint32).view(np.float32), tl.float32)


def nearest_bf16(handle: TensorHandle) -> TensorHandle:
    values = np.array(handle.data, dtype=np.float32)
    bits = values.view(np.uint32)
    ties_to_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, ties_to_even).astype(np.uint16), tl.bfloat16)


def cast(source: TensorHandle, target: tl.dtype) -> TensorHandle:
    if target.scalar == tl.bfloat16:
        return nearest_bf16(widened(source))
    return InterpreterBuilder.cast_impl(builder, widened(source), target)


def binary_op(left: TensorHandle, right: TensorHandle, op: Callable) -> TensorHandle:
    result = InterpreterBuilder.binary_op(builder, widened(left), widened(right), op)
    return nearest_bf16(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result


def dot(left: TensorHandle, right: TensorHandle, *rest: object) -> TensorHandle:
    return InterpreterBuilder.create_dot(builder, widened(left), widened(right), *rest)


def install() -> None:
    builder.cast_impl, builder.binary_op, builder.create_dot = cast, binary_op, dot
    # It would do all integer arithmetic twice, for an assertion that only Triton's debug mode makes.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch_the_language_once_a_launch()


def patch_the_language_once_a_launch():
    """It does so again for every call of a device function, which is most of its time."""
    patch, execute, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or execute(*args, **kwargs)
