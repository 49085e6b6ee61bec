"""One optimizer step of a BERT: alone, or under DeepSpeed ZeRO."""

import contextlib
import copy
import importlib.util
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbert.device.checks import require_checked_kernels
from fastbert.device.tune import choices_for_run, graph_tokens
from fastbert.device.work import Work
from fastbert.errors import require
from fastbert.model.batch import Batch
from fastbert.train.deepspeed_config import deepspeed_config
from fastbert.train.flat import FlatModel
from fastbert.train.graphs import Graphs, rounding_tolerance
from fastbert.train.optimizer import Optimizer
from fastbert.train.partition import BatchFunction, Unpartitioned
from fastbert.train.plan import KEPT_LAYERS, Load, Plan, layer_traffic_seconds, plan_training
from fastbert.train.ranks import Ranks
from fastbert.train.settings import EngineSettings
from fastbert_kernels import tuning
from fastbert_kernels.dropout import drawing_from


class Engine:
    """Takes over `model`, a transformers model in fp32 on the host. `loss_sums` gives a sum for each loss."""

    def __init__(
        self, model: Any, loss_sums: BatchFunction, settings: EngineSettings, ranks: Ranks, plan: Plan
    ) -> None:
        self.loss_sums, self.ranks, self.plan = loss_sums, ranks, plan
        self.tuning: dict[str, Any] | None = None
        """What was measured on the card, for a checkpoint to keep."""
        self.plain_model = copy.deepcopy(model) if ranks.leader else None
        model.base_model.gradient_checkpointing = settings.activation_checkpointing
        self.model = FlatModel(model, ranks.count).train()
        for above, layer in enumerate(reversed(self.model.layers)):
            layer.recompute = plan.recompute and above >= KEPT_LAYERS
            layer.regather_for_backward = not settings.activation_checkpointing
        self.partition = _partition(self.model, settings, ranks, plan)
        self.optimizer = Optimizer(self.partition, settings)
        # The masters were made from weights that had already been rounded.
        self.optimizer.distribute("master", self.plain_model.state_dict() if self.plain_model else {})

        self.pass_graphs: Graphs | None = None
        self.update_graphs: Graphs | None = None
        if plan.graphs:
            checked, buffers = settings.cuda_graphs == "auto", self.partition.buffers
            gradients = [
                slot.view(flat) for unit, flat in zip(self.model.units, buffers, strict=True) for slot in unit.slots
            ]
            self.pass_graphs = Graphs("training", ranks.device, checked, gradients, rounding_tolerance(plan.dtype))
            if self.optimizer.capturable:
                self.update_graphs = Graphs("the optimizer", ranks.device, checked, self.optimizer.state())

    def step(self, batches: Sequence[Batch], lr: float, seed: int | None = None) -> Tensor:
        """Train on this rank's `plan.passes` batches. Returns its share of each mean loss, and sets `grad_norm`.

        It waits for the device only to check a new graph. With `plan.graphs` the batches should be rounded up.
        A batch whose counts are all zero only keeps this rank in step with the others, and adds nothing.
        Dropout follows `seed` if it is given. A GPU's graphs draw only from the device's own generator, so that is set.
        """
        counts = np.array([batch.counts for batch in batches])
        if self.ranks.count == 1:
            weights = self._send(((counts > 0) / counts.sum(0).clip(min=1)).tolist(), torch.float32)
        else:
            totals = self.ranks.sum(self._send(counts.sum(0).tolist(), torch.float32))
            weights = self._send((counts > 0).tolist(), torch.float32) / totals.clamp(min=1)
        passes = partial(self._passes, batches, weights)
        with drawing_from(None if seed is None else self._seeded(seed)):
            shares = self.pass_graphs.or_uncaptured(passes) if self.pass_graphs else passes()
        self.partition.end_step(partial(self._update, lr))
        return shares

    def _seeded(self, seed: int) -> torch.Generator | None:
        if self.ranks.device.type != "cuda":
            return torch.Generator().manual_seed(seed)
        torch.cuda.default_generators[self.ranks.device.index].manual_seed(seed)
        return None

    def _passes(self, batches: Sequence[Batch], weights: Tensor) -> Tensor:
        self.partition.begin_step()
        passes = enumerate(zip(batches, weights, strict=True), start=1)
        shares = [self._pass(batch, weight, last=number == len(batches)) for number, (batch, weight) in passes]
        return torch.stack(shares).sum(0) if len(shares) > 1 else shares[0]

    def _send(self, values: Any, dtype: torch.dtype) -> Tensor:
        device = self.ranks.device
        return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda").to(device, non_blocking=True)

    def _pass(self, batch: Batch, weight: Tensor, last: bool) -> Tensor:
        def forward_and_backward(batch: Batch, weight: Tensor) -> Tensor:
            shares = self.partition.forward(self.loss_sums, batch) * weight
            self.partition.backward(self.optimizer.scaled(shares.sum()), last)
            return shares.detach()

        if self.pass_graphs:
            return self.pass_graphs.run_batch(self.loss_sums, forward_and_backward, batch, weight)
        return forward_and_backward(batch.to(self.ranks.device), weight)

    def _update(self, lr: float) -> None:
        step, rate = self.optimizer.step, self._send(lr, torch.float64)
        # The kernel takes the rate in fp32.
        self.grad_norm = (
            self.update_graphs(None, step, rate, value=np.float32(lr)) if self.update_graphs else step(rate)
        )

    @torch.no_grad()
    def apply(self, function: BatchFunction, batch: Batch) -> Tensor:
        """`function(model, batch)` with dropout off. Under ZeRO-3 all ranks must call it equally often."""
        self.model.eval()
        try:
            return self.partition.forward(function, batch.to(self.ranks.device))
        finally:
            self.model.train()

    def export(self) -> Any:
        """On the leader, the stock transformers model with the fp32 master weights. Every rank must call it."""
        masters = self.optimizer.collect("master")
        if self.plain_model is not None:
            self.plain_model.load_state_dict(masters, strict=False)
        return self.plain_model

    def close(self) -> None:
        # DeepSpeed's engine holds this one in a cycle, so the graphs would live on until the collector came.
        for graphs in filter(None, (self.pass_graphs, self.update_graphs)):
            graphs.close()
        self.partition.close()


@contextlib.contextmanager
def started_engine(
    model: Any, loss_sums: BatchFunction, settings: EngineSettings, ranks: Ranks, load: Load, steps: int,
    recorded: dict[str, Any] | None = None,
) -> Iterator[Engine]:  # fmt: skip
    """An engine that is planned for this machine, on kernels that are tuned and checked for its card.

    `recorded` is the `tuning` of the run that this one resumes. On the same card it holds again, to give the same bits.
    """
    card, plan = ranks.gather(tuning.card(ranks.device).name)[0], plan_training(model, settings, ranks, load)
    sizes: dict[str, Any] = {"tokens": round(plan.micro_size * load.mean_tokens), "sequences": plan.micro_size}
    work = Work.of(model.config, ranks.device, plan.dtype, **sizes, longest=load.most_tokens)

    def measure() -> dict[str, Any]:
        choices = choices_for_run(work, steps * plan.passes * model.config.num_hidden_layers)
        return {"card": card, "choices": choices, "graph_tokens": graph_tokens(work)}

    measured = recorded if recorded and recorded["card"] == card else ranks.on_leader(measure)
    # A resumed run keeps its plan, unless its number of ranks is known to have changed.
    if measured is not recorded or measured.get("ranks", ranks.count) != ranks.count:
        traffic_tokens = round(layer_traffic_seconds(model, ranks, plan) / work.token_seconds())
        measured = measured | {"ranks": ranks.count, "traffic_tokens": traffic_tokens}
    with tuning.pinned(measured["choices"]):
        job: dict[str, Any] = {
            "masked_lm": load.label_share > 0,
            "optimizers": () if settings.apex else (settings.optimizer,),
        }
        require_checked_kernels(work._replace(tokens=plan.micro_size * load.most_tokens, **job))
        plan = plan_training(model, settings, ranks, load, measured["graph_tokens"], measured.get("traffic_tokens", 0))
        with contextlib.closing(Engine(model, loss_sums, settings, ranks, plan)) as engine:
            engine.tuning = measured
            yield engine


def _partition(model: FlatModel, settings: EngineSettings, ranks: Ranks, plan: Plan) -> Unpartitioned:
    if plan.zero is None:
        return Unpartitioned(model, ranks, plan)
    config = deepspeed_config(settings, plan)
    require(importlib.util.find_spec("deepspeed"), "ZeRO needs DeepSpeed, which is installed on Linux only")
    # Importing DeepSpeed takes seconds, so every check comes first.
    from fastbert.train import zero

    return zero.partition(model, ranks, plan, config)
