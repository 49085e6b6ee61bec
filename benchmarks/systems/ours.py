"""fastbert: on the engine that its commands use, and dropped into a user's own code."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastbert
from benchmarks.batches import MASK_RATE, take
from benchmarks.parts import environment
from benchmarks.systems.base import System, pin
from benchmarks.systems.inference import Forward
from benchmarks.systems.stock import Eager
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.infer.rows import by_length
from fastbert.infer.runner import Runner
from fastbert.model.batch import Batch
from fastbert.tasks import pretraining
from fastbert.tasks.classify import Classify
from fastbert.tasks.embed import Embed
from fastbert.train.engine import started_engine
from fastbert.train.plan import Load
from fastbert.train.ranks import join_ranks
from fastbert.train.settings import EngineSettings

FLAGS: dict[str, dict[str, int]] = {"fastbert-zero-2": {"zero": 2}, "fastbert-no-graphs": {"cuda_graphs": False}}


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
        loss_sums = Classify.loss_sums if finetuning else pretraining.loss_sums
        load = Load(workload.longest, workload.mean_length, 0.0 if finetuning else MASK_RATE)
        settings = EngineSettings(batch_size=workload.sequences, **flags)
        # So short a run uses what `fastbert tune` has cached, and tunes nothing itself.
        self.engine = self.enter_context(started_engine(model, loss_sums, settings, join_ranks(), load, steps=100))
        plan = self.engine.plan
        words = [f"{plan.passes} x {plan.micro_size}", *["recompute"] * plan.recompute, *["graphs"] * plan.graphs]
        self.notes |= {"plan": ", ".join(words), "tuning": self.engine.tuning}

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[list[Batch]]:
        plan = self.engine.plan

        def one_pass(part: MaskedExamples) -> Batch:
            batch = self.to_batch(part)
            return (batch.rounded_up() if plan.graphs else batch).map(pin)

        passes = np.array_split(np.arange(self.workload.sequences), plan.passes)
        return [[one_pass(take(step, numbers)) for numbers in passes] for step in examples]

    def step(self, batch: list[Batch]) -> Tensor:
        return self.engine.step(batch, self.lr).sum()

    def first_moments(self) -> dict[str, Tensor]:
        return self.engine.optimizer.collect("mean")

    def trained_weights(self) -> dict[str, Tensor]:
        return self.engine.export().state_dict()


class Embedding(System):
    """What `fastbert embed` does after tokenizing."""

    def __init__(self, model: Any, workload: Workload, **flags: Any) -> None:
        super().__init__(model, workload)
        self.runner = Runner(model, join_ranks(), "auto", **flags)
        self.outputs = Embed(model.config, None, "mean", [model.config.num_hidden_layers]).outputs  # type: ignore[arg-type]

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Any]:
        return [self._batches(texts) for texts in examples]

    def _batches(self, examples: MaskedExamples) -> tuple[list[Batch], np.ndarray]:
        passes = by_length(examples.lengths, self.runner.pass_tokens)
        parts = [take(examples, numbers) for numbers in passes]
        batches = [Batch.pack(x.input_ids, x.token_type_ids, x.lengths, counts=(len(x.lengths),)) for x in parts]
        return batches, np.concatenate(passes).argsort()

    def step(self, batch: tuple[list[Batch], np.ndarray]) -> Tensor:
        return torch.cat([self.runner(self.outputs, part)[: part.counts[0]] for part in batch[0]]).cpu()[batch[1]]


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
    return (OnEngine if workload.trains else Embedding)(model, workload, **FLAGS.get(name, {}))
