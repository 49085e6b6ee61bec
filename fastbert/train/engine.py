"""One optimizer step of a BERT on the DeepSpeed engine."""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastbert.errors import require
from fastbert.model.batch import Batch
from fastbert.model.flat import FlatWeights, flatten_model
from fastbert.train.deepspeed_config import deepspeed_config
from fastbert.train.graphs import GraphedLoss
from fastbert.train.optimizer import Optimizer
from fastbert.train.ranks import Ranks
from fastbert.train.settings import EngineSettings

BatchFunction = Callable[[Any, Batch], Tensor]
# Beyond these a larger pass is no faster.
MOST_TOKENS = {"cuda": 32_768, "cpu": 4096}


def micro_batch_size(settings: EngineSettings, config: Any, seq_len: int, ranks: Ranks) -> int:
    """The flag's value, or as many full rows as fit in about half of the smallest device's memory."""
    if settings.micro_batch_size:
        return settings.micro_batch_size
    tokens = MOST_TOKENS[ranks.device.type]
    if ranks.device.type == "cuda":
        layer = (8 * config.hidden_size + 2 * config.intermediate_size) * ranks.dtype(settings.precision).itemsize
        layer += config.num_attention_heads * seq_len // 8
        memory = min(ranks.gather(torch.cuda.get_device_properties(ranks.device).total_memory))
        tokens = min(tokens, memory // 2 // (layer * (config.num_hidden_layers + 2)))
    return max(1, tokens // seq_len)


class _Runner(nn.Module):
    """What DeepSpeed wraps."""

    def __init__(self, model: FlatWeights) -> None:
        super().__init__()
        self.model = model
        self.graphs: GraphedLoss | None = None

    def forward(self, function: BatchFunction, batch: Batch) -> Tensor:
        return self.graphs(batch) if self.graphs and self.training else self.model(function, batch)


class Engine:
    """Takes over `model`, a transformers BERT in fp32 on the host. `loss_sums` gives a sum for each loss."""

    def __init__(
        self, model: Any, loss_sums: BatchFunction, settings: EngineSettings, ranks: Ranks, micro_size: int
    ) -> None:
        self.loss_sums, self.ranks = loss_sums, ranks
        require(not settings.cuda_graphs or ranks.device.type == "cuda", "--cuda_graphs needs a GPU")
        share = -(-settings.batch_size // ranks.count)
        self.passes = -(-share // micro_size)
        self.micro_size = -(-share // self.passes)
        config = deepspeed_config(settings, ranks.dtype(settings.precision), ranks.count, self.micro_size, self.passes)
        require(importlib.util.find_spec("deepspeed"), "training needs DeepSpeed, which is installed on Linux only")
        # Importing DeepSpeed takes seconds, so every check comes first.
        from fastbert.train import zero

        self.plain_model = copy.deepcopy(model) if ranks.leader else None
        model.base_model.gradient_checkpointing = settings.activation_checkpointing
        self.runner = _Runner(flatten_model(model, ranks.count))
        units = [module for module in self.runner.modules() if isinstance(module, FlatWeights)]
        for layer in units[1:]:
            layer.regather_for_backward = settings.zero == 3 and not settings.activation_checkpointing
        if settings.cuda_graphs:
            self.runner.graphs = GraphedLoss(self.runner.model, loss_sums, accumulates=self.passes > 1)
        self.zero = zero.start(self.runner, [unit.flat for unit in units], config, ranks, self._optimizer_step)
        self.optimizer = Optimizer(units, self.zero, settings)
        # DeepSpeed made its master weights from weights that it had already rounded.
        self.optimizer.distribute("master", self.plain_model.state_dict() if self.plain_model else {})
        self.runner.train()

    def _optimizer_step(self) -> None:
        self.grad_norm = self.optimizer.step(self.lr)

    def step(self, batches: Sequence[Batch], lr: float) -> Tensor:
        """Train on this rank's `passes` batches. Returns its share of each mean loss, and never waits for the device.

        A batch whose counts are all zero only keeps this rank in step with the others, and adds nothing.
        """
        self.lr, device = lr, self.ranks.device
        counts = torch.tensor(
            [batch.counts for batch in batches], dtype=torch.float32, pin_memory=device.type == "cuda"
        )
        counts = counts.to(device, non_blocking=True)
        weights = (counts > 0) / self.ranks.sum(counts.sum(0)).clamp(min=1)
        scale = self.optimizer.counters["loss_scale"].float() * self.zero.divisor
        losses = []
        for batch, weight in zip(batches, weights, strict=True):
            shares = self.zero.engine(self.loss_sums, batch.to(device)) * weight
            self.zero.backward(shares.sum() * scale)
            self.zero.engine.step()
            losses.append(shares.detach())
        return torch.stack(losses).sum(0)

    @torch.no_grad()
    def apply(self, function: BatchFunction, batch: Batch) -> Tensor:
        """`function(model, batch)` with dropout off. Under ZeRO-3 all ranks must call it equally often."""
        self.runner.eval()
        try:
            return self.zero.engine(function, batch)
        finally:
            self.runner.train()

    def export(self) -> Any:
        """On the leader, the stock transformers model with the fp32 master weights. Every rank must call it."""
        masters = self.optimizer.collect("master")
        if self.plain_model is not None:
            self.plain_model.load_state_dict(masters, strict=False)
        return self.plain_model
