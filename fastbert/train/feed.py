"""Splits a step's examples among ranks and passes, and makes their batches ahead of time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from fastbert.model.batch import Batch
from fastbert.train.ranks import Ranks
from fastbert.train.task import BatchSource

Item = TypeVar("Item")
Made = TypeVar("Made")
AHEAD = 3


class Share(NamedTuple):
    """This rank's part of some examples."""

    numbers: list[np.ndarray]
    batches: list[Batch]
    lengths: np.ndarray
    """Of all the examples, on every rank."""


def split_evenly(lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Positions for each part. Going back and forth from the longest gives the parts about equal tokens."""
    order = np.argsort(-lengths, kind="stable")
    turn = np.arange(len(order)) % (2 * parts)
    part = np.minimum(turn, 2 * parts - 1 - turn)
    return np.split(order[np.argsort(part, kind="stable")], np.bincount(part, minlength=parts).cumsum()[:-1])


def make_share(source: BatchSource, numbers: np.ndarray, ranks: Ranks, passes: int, rounded: bool = False) -> Share:
    """Collectives need every rank in every pass, so a pass with no example gets one that counts for nothing."""
    lengths = source.lengths(numbers)
    mine = [numbers[part] for part in split_evenly(lengths, ranks.count * passes)[ranks.rank :: ranks.count]]
    batches = []
    for part in mine:
        batch = source.batch(part if len(part) else numbers[:1])
        batch = batch if len(part) else replace(batch, counts=(0,) * len(batch.counts))
        batches.append((batch.rounded_up() if rounded else batch).pinned_for(ranks.device))
    return Share(mine, batches, lengths)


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
