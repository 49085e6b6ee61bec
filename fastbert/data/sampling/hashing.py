"""Random numbers as pure functions of counters, so that any example can be made without the ones before it."""

import math

import numpy as np

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
FEISTEL_ROUNDS = 6


def draw(keys: np.ndarray | int, counters: np.ndarray | int) -> np.ndarray:
    """SplitMix64's output at each counter of each key, as non-negative int64. The arguments broadcast."""
    steps = np.array(counters, np.uint64, ndmin=1) + np.uint64(1)
    bits = np.asarray(keys).astype(np.uint64) + steps * GOLDEN_RATIO
    bits ^= bits >> 30
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return (bits >> 1).view(np.int64)


def draws(keys: np.ndarray, count: int) -> np.ndarray:
    """`count` independent numbers for each key, as [count, keys]."""
    return draw(keys, np.arange(count)[:, None])


def shuffle(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """What stands at each position in its key's permutation of range(size), with no table of that size.

    A Feistel network permutes the smallest square that holds `size`; what lands outside goes through again.
    """
    side = math.isqrt(size - 1) + 1
    left, right = np.divmod(positions, side)
    for round_keys in draws(keys, FEISTEL_ROUNDS):
        left, right = right, (left + draw(round_keys, right) % side) % side
    shuffled = left * side + right
    outside = shuffled >= size
    if outside.any():
        shuffled[outside] = shuffle(shuffled[outside], size, keys[outside])
    return shuffled
