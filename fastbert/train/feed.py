"""Deals a step's examples out to ranks and passes, and makes their batches ahead of time."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from fastbert.model.batch import Batch
from fastbert.train.ranks import Ranks
from fastbert.train.task import BatchSource

Item = TypeVar("Item")
Made = TypeVar("Made")
AHEAD = 3
# Held while a CUDA graph is captured: pinning memory in another thread would spoil the capture.
GPU_CALLS = threading.Lock()


class Share(NamedTuple):
    """This rank's part of some examples."""

    numbers: list[np.ndarray]
    batches: list[Batch]
    lengths: np.ndarray
    """Of all the examples, on every rank."""


def deal(lengths: np.ndarray, hands: int) -> list[np.ndarray]:
    """Positions for each hand. Dealing back and forth from the longest gives them about equal tokens."""
    order = np.argsort(-lengths, kind="stable")
    turn = np.arange(len(order)) % (2 * hands)
    hand = np.minimum(turn, 2 * hands - 1 - turn)
    return np.split(order[np.argsort(hand, kind="stable")], np.bincount(hand, minlength=hands).cumsum()[:-1])


def make_share(source: BatchSource, numbers: np.ndarray, ranks: Ranks, passes: int, rounded: bool = False) -> Share:
    """An empty hand gets a stand-in that counts for nothing, since collectives need every rank in every pass."""
    lengths = source.lengths(numbers)
    hands = [numbers[hand] for hand in deal(lengths, ranks.count * passes)[ranks.rank :: ranks.count]]
    batches = []
    for hand in hands:
        batch = source.batch(hand if len(hand) else numbers[:1])
        batch = batch if len(hand) else replace(batch, counts=(0,) * len(batch.counts))
        batches.append(batch.rounded_up() if rounded else batch)
    if ranks.device.type == "cuda":
        # A new thread starts on GPU 0, where pinning would make a second CUDA context.
        with GPU_CALLS, torch.cuda.device(ranks.device):
            batches = [batch.map(torch.Tensor.pin_memory) for batch in batches]
    return Share(hands, batches, lengths)


def ahead(make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
    """`map`, kept a few items ahead by a thread."""
    waiting: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(1) as thread:
        for item in items:
            waiting.append(thread.submit(make, item))
            if len(waiting) > AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
