"""The random mask that every kernel shares, and its counterpart for the references.

An element is kept if its 16-bit draw reaches a threshold, so a rate is rounded to a multiple of 2^-16
and survivors are scaled by the rounded rate. A mask depends on the seed and the element's place alone.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels.backend import ceil_div
from fastbert_kernels.language import tl, triton
from fastbert_kernels.launch import launch

DRAWS = 1 << 16
_thread = threading.local()


def threshold(rate: float) -> int:
    if not 0 <= rate <= 1:
        raise ValueError(f"a dropout rate lies between 0 and 1, not {rate}")
    return round(rate * DRAWS)


def keep_scale(rate: float) -> float:
    kept = DRAWS - threshold(rate)
    return DRAWS / kept if kept else 0.0


@functools.cache
def kernel_constants(rate: float) -> tuple[int, float]:
    return threshold(rate), keep_scale(rate)


def own_generator() -> torch.Generator | None:
    return None if torch.compiler.is_compiling() else getattr(_thread, "generator", None)


@contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """In this thread dropout draws from `generator`, and leave torch's global one alone."""
    before, _thread.generator = own_generator(), generator
    try:
        yield
    finally:
        _thread.generator = before


def random_integers(low: int, high: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    # torch.compile takes no generator, not even None.
    own: dict[str, Any] = {"generator": generator} if (generator := own_generator()) else {}
    return torch.randint(low, high, shape, device=device, **own)


def draw_seed(device: torch.device, *rates: float) -> Tensor | None:
    """A seed from torch's generator, or None if nothing is dropped.

    It stays on the device: drawing it never waits for the GPU, and a CUDA graph draws anew on each replay.
    """
    return random_integers(0, 1 << 62, (1,), device) if any(map(threshold, rates)) else None


@triton.jit
def _random_words(seed, row, group, plane, call):
    """128 bits of Philox 4x32. Each coordinate has a counter of its own, so none wraps on a large input.

    Seven rounds are the fewest that pass BigCrush (Salmon et al., 2011). The bits are those of `tl.philox`,
    which spends two instructions on each product where this spends one.
    """
    zero = (row * 0 + group * 0).to(tl.uint32)
    a, b = zero + row.to(tl.uint32), zero + tl.cast(group, tl.uint32)
    c, d = zero + tl.cast(plane, tl.uint32), zero + call
    low_key, high_key = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(7):
        left, right = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, b = (right >> 32).to(tl.uint32) ^ b ^ low_key, right.to(tl.uint32)
        c, d = (left >> 32).to(tl.uint32) ^ d ^ high_key, left.to(tl.uint32)
        low_key = tl.add(low_key, 0x9E3779B9, sanitize_overflow=False)
        high_key = tl.add(high_key, 0xBB67AE85, sanitize_overflow=False)
    return a, b, c, d


@triton.jit
def keep_tile(seed, rows, first_group, threshold, COLUMNS: tl.constexpr):
    """A mask [rows, COLUMNS] of booleans, drawn in groups of eight: what one thread loads at a time."""
    a, b, c, d = _random_words(seed, rows[:, None], first_group + tl.arange(0, COLUMNS // 8)[None, :], 0, 0)
    words = tl.join(tl.join(a, b), tl.join(c, d))
    return tl.reshape(tl.join(words & 0xFFFF, words >> 16), (rows.shape[0], COLUMNS)).to(tl.int32) >= threshold


@triton.jit
def keep_word(seed, row, word, head, threshold):
    """A mask packed in bits, for keys `32 * word` onwards of one query row and head.

    The draws are bit-sliced: sixteen random words hold one bit each of 32 draws, so that one logic
    instruction advances all 32 comparisons.
    """
    reached = (row * 0 + word * 0).to(tl.int32) - 1
    for call in tl.static_range(4):
        words = _random_words(seed, row, word, head + 1, call)
        for i in tl.static_range(4):
            drawn = words[i].to(tl.int32, bitcast=True)
            threshold_bit_clear = ((threshold >> (4 * call + i)) & 1) - 1
            reached = (reached & drawn) | (threshold_bit_clear & (reached | drawn))
    return reached


@triton.jit(do_not_specialize=["count", "width", "first_row", "head", "threshold"])
def _write_mask(Mask, Seed, count, width, first_row, head, threshold, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)[None, :]
    if head is None:
        keep = keep_tile(tl.load(Seed), first_row + rows, first // 8, threshold, COLUMNS)
    else:
        keep = (keep_word(tl.load(Seed), first_row + rows[:, None], columns // 32, head, threshold) >> columns % 32) & 1
    tl.store(
        Mask + rows.to(tl.int64)[:, None] * width + columns, keep, mask=(rows < count)[:, None] & (columns < width)
    )


def kernel_mask(seed: Tensor, rate: float, rows: range, width: int, head: int | None = None) -> Tensor:
    """The mask that kernels derive from `seed`, to hand to a reference: a layer norm's, or an attention head's."""
    mask = seed.new_empty((len(rows), width), dtype=torch.int8)
    grid, sizes = (ceil_div(len(rows), 64), ceil_div(width, 128)), (len(rows), width, rows.start)
    launch(_write_mask, grid, mask, seed, *sizes, head, threshold(rate), ROWS=64, COLUMNS=128, num_warps=16)
    return mask.bool()


def reference_dropout(x: Tensor, rate: float, keep: Tensor | None = None) -> Tensor:
    if not threshold(rate):
        return x
    if keep is None:
        # Four draws from each random number: the generator is what dropout costs on a CPU.
        numbers = random_integers(-(1 << 63), (1 << 63) - 1, (ceil_div(x.numel(), 4),), x.device)
        keep = numbers.view(torch.int16)[: x.numel()].view(x.shape) >= min(threshold(rate), DRAWS - 1) - DRAWS // 2
    return x * keep * keep_scale(rate)
