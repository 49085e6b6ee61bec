"""What is asked of a system, and the training recipe that all of them follow."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch._inductor
from torch import Tensor

from benchmarks.timing import DEVICE, DTYPE, ON_GPU
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.train.settings import EngineSettings

RECIPE = EngineSettings()
LR = 1e-4


def pin(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if ON_GPU else tensor


def on_device(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: x.to(DEVICE, non_blocking=True) if isinstance(x, Tensor) else x for name, x in batch.items()}


def pinned(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: pin(x) if isinstance(x, Tensor) else x for name, x in batch.items()}


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, DTYPE if ON_GPU else None, enabled=ON_GPU)


def compiled(function: Callable[..., Any], mode: str | None, dynamic: bool | None = None) -> Any:
    if ON_GPU:
        return torch.compile(function, mode=mode, dynamic=dynamic)
    # On a CPU the compiler's own random numbers make dropout three times slower than eager's.
    options = torch._inductor.list_mode_options(mode or "default") | {"fallback_random": True}
    return torch.compile(function, options=options, dynamic=dynamic)


def fused_adamw(parameters: Sequence[Tensor]) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": RECIPE.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, LR, (RECIPE.beta1, RECIPE.beta2), RECIPE.eps, fused=True)


class System(ExitStack):
    """Takes over `model`, which is in fp32 on the host. As a context, it lets go of what it holds."""

    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__()
        self.model, self.workload, self.lr = model, workload, LR
        self.notes: dict[str, Any] = {"compile_mode": None}

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Any]:
        """Batches in pinned host memory. Copying one to the device is part of its step."""
        raise NotImplementedError

    def step(self, batch: Any) -> Tensor:
        """Forward, backward, clipping and the optimizer, which gives the loss. Or inference, which gives vectors."""
        raise NotImplementedError

    def first_moments(self) -> dict[str, Tensor]:
        """Adam's, by transformers' names. After one step they are the clipped gradients, times a constant."""
        raise NotImplementedError

    def trained_weights(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    def run(self, batches: Sequence[Any], rounds: int, after_round: Callable[[], None] = lambda: None) -> Tensor:
        """Go through the batches `rounds` times. Returns what the last step gave, on the host."""
        for _ in range(rounds):
            for batch in batches:
                result = self.step(batch)
            after_round()
        return result.float().cpu()
