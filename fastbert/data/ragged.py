"""Index arithmetic for runs of different lengths laid end to end."""

import numpy as np


def cumulative(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts, and then where the last one ends."""
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each `arange(start, start + length)`, concatenated."""
    cu_lengths = cumulative(lengths)
    return np.repeat(starts - cu_lengths[:-1], lengths) + np.arange(cu_lengths[-1])
