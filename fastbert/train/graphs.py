"""Forward and backward replayed from CUDA graphs, one for each size that batches are rounded up to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastbert.model.batch import Batch
from fastbert.model.flat import FlatWeights
from fastbert.train.feed import GPU_CALLS

# Sizes beyond these run uncaptured. Each graph keeps its own copy of the gradients.
MOST_GRAPHS = 16


class GraphedLoss:
    """Only the model is captured. DeepSpeed's hooks run after each replay, as they do after a plain backward."""

    def __init__(self, model: FlatWeights, loss_sums: Callable[[Any, Batch], Tensor], accumulates: bool) -> None:
        self.model, self.loss_sums, self.accumulates = model, loss_sums, accumulates
        self.graphs: dict[tuple[int, ...], Callable[..., Tensor]] = {}
        self.pool: Any = None

    def __call__(self, batch: Batch) -> Tensor:
        size = (batch.max_seqlen, batch.max_read_rows, *map(len, batch.tensors().values()))
        weights = {name: flat for name, flat in self.model.named_parameters() if flat.requires_grad}
        if size not in self.graphs:
            if len(self.graphs) == MOST_GRAPHS:
                return self.model(self.loss_sums, batch)
            self.graphs[size] = self._capture(weights, batch)
        return self.graphs[size](*map(self._protect, weights.values()), *batch.tensors().values())

    def _protect(self, flat: Tensor) -> Tensor:
        """Autograd would adopt the graph's gradient buffer as `.grad`, and the next replay overwrite the sum."""
        if self.accumulates:
            flat = flat.view_as(flat)
            flat.register_hook(torch.clone)
        return flat

    def _capture(self, weights: Mapping[str, Tensor], batch: Batch) -> Any:
        def function(*tensors: Tensor) -> Tensor:
            vectors: dict[str, Any] = dict(zip(batch.tensors(), tensors[len(weights) :], strict=True))
            stand_ins = dict(zip(weights, tensors[: len(weights)], strict=True))
            return torch.func.functional_call(self.model, stand_ins, (self.loss_sums, replace(batch, **vectors)))

        # New leaves on the same memory: the parameters' own autograd nodes belong to the default stream.
        samples = [flat.detach().requires_grad_() for flat in weights.values()]
        samples += [vector.clone() for vector in batch.tensors().values()]
        # A forward is always followed by its own backward, so the graphs can share their activations' memory.
        self.pool = self.pool or torch.cuda.graph_pool_handle()
        # The warm-up passes draw dropout seeds, which must not shift this step's.
        with GPU_CALLS, torch.random.fork_rng([samples[0].device] if samples[0].is_cuda else []):
            return torch.cuda.make_graphed_callables(function, tuple(samples), pool=self.pool)
