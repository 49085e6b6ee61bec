"""Runs a model over batches, with no gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastbert.device.tune import graph_tokens
from fastbert.errors import require
from fastbert.model.batch import Batch
from fastbert.model.families import layers_of
from fastbert.train.flat import FlatLayer
from fastbert.train.graphs import Graphs, rounding_tolerance
from fastbert.train.plan import inference_tokens
from fastbert.train.ranks import Ranks
from fastbert.train.settings import GraphChoice


class Runner:
    """Takes over `model`, and moves it to this rank's device."""

    def __init__(self, model: Any, ranks: Ranks, precision: str, cuda_graphs: GraphChoice = "auto") -> None:
        self.device, dtype = ranks.device, ranks.dtype(precision)
        require(self.device.type == "cuda" or cuda_graphs is not True, "--cuda_graphs true needs a GPU")
        self.pass_tokens = inference_tokens(model, ranks, dtype)
        """The tokens in a pass that fits, and beyond which none is faster."""
        self.model = model.to(self.device, dtype).eval()
        # Q, K and V are joined once, and not in every pass.
        layers = layers_of(model.base_model)
        for depth, layer in enumerate(layers):
            layers[depth] = flat = FlatLayer(layer, "", ranks=1)
            flat.fix()
        self.graphs: Graphs | None = None
        if self.device.type == "cuda" and cuda_graphs:
            self.graphs = Graphs("inference", self.device, cuda_graphs == "auto", (), rounding_tolerance(dtype))
            self.graph_tokens = (
                graph_tokens(model.config, self.device, dtype) if cuda_graphs == "auto" else float("inf")
            )

    @torch.inference_mode()
    def __call__(self, function: Callable[[Any, Batch], Tensor], batch: Batch) -> Tensor:
        """`function(model, batch)` for a batch on the host. The result stays on the device.

        The batch may gain slack: tokens, read rows, empty sequences and examples, and IGNORED labels and targets.
        The result may then have more rows, after the real ones. `function` must not wait for the device, and is
        replayed from a graph only if it is the same function each time.
        """
        if self.graphs and self.graphs.on and len(batch.input_ids) < self.graph_tokens:
            rounded = batch.rounded_up(sequences=True).pinned_for(self.device)
            return self.graphs.or_uncaptured(
                partial(self.graphs.run_batch, function, partial(function, self.model), rounded)
            )
        return function(self.model, batch.pinned_for(self.device).to(self.device))
