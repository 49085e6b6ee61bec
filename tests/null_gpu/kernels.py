"""Kernels for the null GPU's own tests to launch."""

import triton
import triton.language as tl


@triton.jit
def scale_kernel(X, Y, factor, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + places, tl.load(X + places, places < count).to(tl.float32) * factor, places < count)


def scale(x, factor):
    y = x.new_empty(x.shape)
    scale_kernel[(triton.cdiv(x.numel(), 16),)](x, y, factor, x.numel(), BLOCK=16)
    return y


@triton.jit
def double_kernel(X, BLOCK: tl.constexpr):
    tl.store(X + tl.arange(0, BLOCK), 2 * tl.load(X + tl.arange(0, BLOCK)))
