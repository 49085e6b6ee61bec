"""fastbert: on the engine that its commands use, and dropped into a user's own code."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastbert
from benchmarks.parts import environment
from benchmarks.systems.base import LR, System, pin
from benchmarks.systems.inference import Forward
from benchmarks.systems.stock import Eager
from benchmarks.workloads import Workload
from fastbert.data.ragged import offsets, ranges
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.infer.runner import Runner
from fastbert.model.batch import Batch
from fastbert.model.encoder import encode
from fastbert.tasks import pretraining
from fastbert.tasks.finetuning.sentences import Classify
from fastbert.train.engine import Engine
from fastbert.train.plan import Load, plan_training
from fastbert.train.ranks import join_ranks
from fastbert.train.settings import EngineSettings


def _class_batch(examples: MaskedExamples) -> Batch:
    ids, segments, lengths = examples.input_ids, examples.token_type_ids, examples.lengths
    firsts, labels = lengths.cumsum() - lengths, examples.next_sentence_label
    return Batch.pack(ids, segments, lengths, read_rows=firsts, counts=(len(lengths),), targets=labels)


class OnEngine(System):
    """`flags` are those of `fastbert pretrain`."""

    def __init__(self, model: Any, workload: Workload, **flags: Any) -> None:
        super().__init__(model, workload)
        finetuning = workload.job == "finetune"
        self.to_batch = _class_batch if finetuning else pretraining.to_batch
        # The task's loss reads the model and the batch alone, so it needs no file.
        loss_sums = object.__new__(Classify).loss_sums if finetuning else pretraining.loss_sums
        settings = EngineSettings(batch_size=workload.sequences, micro_batch_size=workload.sequences, **flags)
        load = Load(workload.longest, (workload.shortest + workload.longest) / 2, 0.0 if finetuning else 0.15)
        plan = plan_training(model, settings, join_ranks(), load, 20_000)
        self.engine = Engine(model, loss_sums, settings, join_ranks(), plan)

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Batch]:
        batches = map(self.to_batch, examples)
        return [(batch.rounded_up() if self.engine.plan.graphs else batch).map(pin) for batch in batches]

    def step(self, batch: Batch) -> Tensor:
        return self.engine.step([batch], LR).sum()

    def first_moments(self) -> dict[str, Tensor]:
        return self.engine.optimizer.collect("mean")


def _mean_vectors(model: Any, batch: Batch) -> Tensor:
    return torch.segment_reduce(encode(model, batch.tokens).float(), "mean", offsets=batch.cu_seqlens, unsafe=True)


class Embedding(System):
    """What `fastbert embed` does after tokenizing."""

    def __init__(self, model: Any, workload: Workload, **flags: Any) -> None:
        super().__init__(model, workload)
        self.runner = Runner(model, join_ranks(), "auto", **flags)

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Any]:
        return [self._batches(texts) for texts in examples]

    def _batches(self, examples: MaskedExamples) -> tuple[list[Batch], np.ndarray]:
        order, starts, batches = np.argsort(-examples.lengths), offsets(examples.lengths), []
        groups = examples.lengths[order].cumsum() // self.runner.pass_tokens
        for numbers in np.split(order, np.flatnonzero(np.diff(groups)) + 1):
            rows = ranges(starts[numbers], examples.lengths[numbers])
            ids, segments = examples.input_ids[rows], examples.token_type_ids[rows]
            batches.append(Batch.pack(ids, segments, examples.lengths[numbers], counts=(len(numbers),)).map(pin))
        return batches, order.argsort()

    def step(self, batch: tuple[list[Batch], np.ndarray]) -> Tensor:
        return torch.cat([self.runner(_mean_vectors, part)[: part.counts[0]] for part in batch[0]]).cpu()[batch[1]]


class DroppedIn(Eager):
    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(fastbert.fuse(model), workload)


class DroppedInForward(Forward):
    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(fastbert.fuse(model), workload)


def choices_of(system: str) -> AbstractContextManager[object]:
    return environment(**({"FASTBERT_MATMUL": "triton"} if system == "fastbert-triton-matmul" else {}))


def new_system(name: str, model: Any, workload: Workload) -> System:
    if workload.job in ("dropin", "infer"):
        return (DroppedIn if workload.trains else DroppedInForward)(model, workload)
    flags = {"fastbert-zero-2": {"zero": 2}, "fastbert-no-graphs": {"cuda_graphs": False}}.get(name, {})
    return (OnEngine if workload.trains else Embedding)(model, workload, **flags)
