"""Runs a model over held-out examples, each once, however many ranks share the work."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from tqdm import tqdm

from fastbert.model.batch import Batch
from fastbert.train.feed import ahead, make_share
from fastbert.train.partition import BatchFunction
from fastbert.train.ranks import Ranks
from fastbert.train.task import ScoringData


def score(
    apply: Callable[[BatchFunction, Batch], Tensor], data: ScoringData, ranks: Ranks, micro_size: int
) -> dict[str, float]:
    """`apply(function, batch)` stands for `function(model, batch)`, and takes a batch on the host."""
    size = micro_size * ranks.count
    starts = range(0, data.count, size)
    shares = ahead(lambda start: make_share(data, np.arange(start, min(start + size, data.count)), ranks, 1), starts)
    outputs = []
    for share in tqdm(shares, "evaluating", len(starts), leave=False, delay=2, disable=None if ranks.leader else True):
        output = apply(data.outputs, share.batches[0])
        if len(share.numbers[0]):
            outputs.append((share.numbers[0], output.cpu()))
    return data.metrics([output for found in ranks.gather(outputs) for output in found])
