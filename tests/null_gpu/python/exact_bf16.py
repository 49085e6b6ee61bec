"""Mends Triton's interpreter, which computes on the bits of bf16 as integers, and truncates where it should round."""

import dataclasses
from collections.abc import Callable

import numpy as np
import triton.language as tl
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
