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
def product_kernel(A, B, C, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    edge, inner = tl.arange(0, SIZE), tl.arange(0, DEPTH)
    a, b = tl.load(A + edge[:, None] * DEPTH + inner[None, :]), tl.load(B + inner[:, None] * SIZE + edge[None, :])
    tl.store(C + edge[:, None] * SIZE + edge[None, :], tl.dot(a, b))


@triton.jit
def copy_kernel(source, target):
    target.store([0, 0], source.load([0, 0]))


@triton.jit
def double_kernel(X, BLOCK: tl.constexpr):
    tl.store(X + tl.arange(0, BLOCK), 2 * tl.load(X + tl.arange(0, BLOCK)))
