"""Runs a model over batches, with no gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastbert.device.checks import require_checked_kernels
from fastbert.device.tune import graph_tokens
from fastbert.device.work import Work
from fastbert.errors import require
from fastbert.model.batch import Batch
from fastbert.model.families import family_of, layers_of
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
            layers[depth] = flat = FlatLayer(family_of(model).block, layer, "", ranks=1)
            flat.fix()
        self.work = Work.of(model.config, self.device, dtype, family_of(model), training=False)
        self.graphs: Graphs | None = None
        if self.device.type == "cuda" and cuda_graphs:
            self.graphs = Graphs("inference", self.device, cuda_graphs == "auto", (), rounding_tolerance(dtype))
            self.graph_tokens = graph_tokens(self.work) if cuda_graphs == "auto" else float("inf")

    @torch.inference_mode()
    def __call__(self, function: Callable[[Any, Batch], Tensor], batch: Batch) -> Tensor:
        """`function(model, batch)` for a batch on the host. The result stays on the device.

        The batch may gain slack: tokens, read rows, empty sequences and examples, and IGNORED labels and targets.
        The result may then have more rows, after the real ones. `function` must not wait for the device, and is
        replayed from a graph only if it is the same function each time.
        """
        graphs = self.graphs if self.graphs and self.graphs.on and len(batch.input_ids) < self.graph_tokens else None
        batch = (batch.rounded_up(sequences=True) if graphs else batch).pinned_for(self.device)
        require_checked_kernels(self.work.for_pass(len(batch.input_ids), batch.tokens.sequences))
        if graphs:
            return graphs.or_uncaptured(partial(graphs.run_batch, function, partial(function, self.model), batch))
        return function(self.model, batch.to(self.device))
