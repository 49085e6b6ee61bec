"""fastbert: on the engine that its commands use, with DeepSpeed taken out, and dropped into a user's own loop."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import fastbert
from benchmarks.systems.base import LR, RECIPE, System, pin
from benchmarks.systems.stock import Eager
from benchmarks.timing import DEVICE, DTYPE
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.model.batch import Batch
from fastbert.model.flat import FlatWeights, flatten_model
from fastbert.tasks import pretraining
from fastbert.tasks.finetuning.sentences import Classify
from fastbert.train.engine import Engine
from fastbert.train.optimizer import Optimizer
from fastbert.train.ranks import join_ranks
from fastbert.train.settings import EngineSettings
from fastbert.train.zero import Unsharded


def _class_batch(examples: MaskedExamples) -> Batch:
    ids, segments, lengths = examples.input_ids, examples.token_type_ids, examples.lengths
    labels: Any = examples.next_sentence_label
    return Batch.pack(
        ids, segments, lengths, read_rows=lengths.cumsum() - lengths, counts=(len(lengths),), targets=labels
    )


class Packed(System):
    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(model, workload)
        finetuning = workload.job == "finetune"
        self.to_batch = _class_batch if finetuning else pretraining.to_batch
        # The task's loss reads the model and the batch alone, so it needs no file.
        self.loss_sums = object.__new__(Classify).loss_sums if finetuning else pretraining.loss_sums

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Batch]:
        return [self.to_batch(batch).map(pin) for batch in examples]

    def mean_loss(self, sums: Tensor, batch: Batch) -> Tensor:
        return torch.stack([total / count for total, count in zip(sums, batch.counts, strict=True)]).sum()


class OnEngine(Packed):
    def __init__(self, model: Any, workload: Workload, cuda_graphs: bool = False) -> None:
        super().__init__(model, workload)
        self.settings = EngineSettings(batch_size=workload.sequences, cuda_graphs=cuda_graphs)
        self.engine = Engine(model, self.loss_sums, self.settings, join_ranks(), micro_size=workload.sequences)

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Batch]:
        batches = super().prepare(examples)
        return [batch.rounded_up().map(pin) for batch in batches] if self.settings.cuda_graphs else batches

    def loss_without_dropout(self, batch: Batch) -> float:
        return self.mean_loss(self.engine.apply(self.loss_sums, batch.to(DEVICE)), batch).item()

    def step(self, batch: Batch) -> Tensor:
        return self.engine.step([batch], LR).sum()


class WithoutDeepSpeed(Packed):
    """The same model and optimizer step with no engine around them. The difference is the engine's cost."""

    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(flatten_model(model, ranks=1).to(DEVICE, DTYPE).train(), workload)
        units = [module for module in self.model.modules() if isinstance(module, FlatWeights)]
        self.flats = [unit.flat for unit in units]
        no_engine = SimpleNamespace(optimizer=None, get_data_types=lambda: (DTYPE, DTYPE))
        self.optimizer = Optimizer(units, Unsharded(no_engine, self.flats, join_ranks()), RECIPE)

    def loss(self, batch: Batch) -> Tensor:
        return self.mean_loss(self.model(self.loss_sums, batch.to(DEVICE)), batch)

    @torch.no_grad()
    def loss_without_dropout(self, batch: Batch) -> float:
        self.model.eval()
        loss = self.loss(batch).item()
        self.model.train()
        return loss

    def step(self, batch: Batch) -> Tensor:
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step(LR)
        for flat in self.flats:
            flat.grad = None
        return loss.detach()


class DroppedIn(Eager):
    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(fastbert.fuse(model), workload)
