"""A run's speed in tokens and FLOPs, and its peak memory."""

import contextlib
import resource
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fastbert.model.families import FAMILIES
from fastbert.train.ranks import Ranks

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


def encoder_flops(config: Any, lengths: np.ndarray) -> float:
    """The matmuls of forward and backward through every layer, for real tokens. The heads are not counted."""
    family, lengths = FAMILIES[config.model_type], lengths.astype(np.float64)
    return 3 * config.num_hidden_layers * float(family.block.flops(family.layer_shape(config), lengths) @ lengths)


class Meter:
    """Rates since the last `restart`, leaving out the time that went on evaluating and saving."""

    def __init__(self, config: Any, ranks: Ranks, half_precision: bool) -> None:
        self.config, self.device = config, ranks.device
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" and half_precision else ""
        self.peak = next((tflops * 1e12 * ranks.count for card, tflops in PEAK_TFLOPS.items() if card in name), None)
        self.restart()

    def restart(self) -> None:
        self.since, self.tokens, self.flops = time.perf_counter(), 0, 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start

    def add(self, lengths: np.ndarray) -> dict[str, float]:
        self.tokens += int(lengths.sum())
        self.flops += encoder_flops(self.config, lengths)
        seconds = time.perf_counter() - self.since
        rates = {"tokens_per_s": self.tokens / seconds, "tflops": self.flops / seconds / 1e12}
        return rates | ({"utilisation": self.flops / seconds / self.peak} if self.peak else {})

    def peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
