"""transformers' BERT in a plain PyTorch loop, as shipped and under torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.batches import padded
from benchmarks.systems.base import RECIPE, System, autocast, compiled, fused_adamw, pin
from benchmarks.timing import DEVICE, ON_GPU
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples

Inputs = dict[str, Tensor]


class Eager(System):
    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(model.to(DEVICE).train(), workload)
        self.parameters = list(model.parameters())
        self.optimizer = fused_adamw(self.parameters)

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        return [{name: pin(tensor) for name, tensor in batch.items()} for batch in self.collate(examples)]

    def collate(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        return [padded(batch) for batch in examples]

    def forward(self, inputs: Inputs) -> Tensor:
        return self.model(**inputs).loss

    def loss(self, inputs: Inputs) -> Tensor:
        with autocast():
            return self.forward(inputs)

    def on_device(self, batch: Inputs) -> Inputs:
        return {name: tensor.to(DEVICE, non_blocking=True) for name, tensor in batch.items()}

    def loss_without_dropout(self, batch: Inputs) -> float:
        self.model.eval()
        # Compiling a second graph for this one call would double the slowest part of a run.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            loss = self.loss(self.on_device(batch)).item()
        self.model.train()
        return loss

    def step(self, batch: Inputs) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        loss = self.loss(self.on_device(batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, RECIPE.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class Compiled(Eager):
    """The graph returns the loss alone, so that the compiler is free to fuse the logits away."""

    def __init__(self, model: Any, workload: Workload, compile_mode: str) -> None:
        super().__init__(model, workload)
        self.forward = compiled(self.forward, compile_mode, dynamic=False)  # type: ignore[method-assign]
        self.notes = {"compile_mode": compile_mode}

    def collate(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        """One length for all batches: static shapes compile to faster code, and to one CUDA graph."""
        longest = max(int(batch.lengths.max()) for batch in examples)
        length = longest + -longest % 8 if ON_GPU and self.workload.ragged else longest
        return [padded(batch, length) for batch in examples]
