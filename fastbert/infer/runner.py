"""Runs a model over batches, with no gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastbert.model.batch import Batch
from fastbert.train.ranks import Ranks
from fastbert.train.settings import GraphChoice


class Runner:
    """Takes over `model`, and moves it to this rank's device."""

    def __init__(self, model: Any, ranks: Ranks, precision: str, cuda_graphs: GraphChoice = "auto") -> None:
        self.model, self.device = model.to(ranks.device, ranks.dtype(precision)).eval(), ranks.device

    @torch.inference_mode()
    def __call__(self, function: Callable[[Any, Batch], Tensor], batch: Batch) -> Tensor:
        """`function(model, batch)` for a batch on the host. The result stays on the device.

        The batch may gain slack: tokens, read rows, empty sequences and examples, and IGNORED labels and targets.
        The result may then have more rows, after the real ones. `function` must not wait for the device.
        """
        return function(self.model, batch.to(self.device))
