"""A job's own random numbers on the CPU. torch's global generator belongs to the caller, and to its other threads."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fastbert_kernels.dropout import drawing_from, own_generator

# By name, since transformers puts functions of its own in torch.nn.init while it draws a model's weights.
TAKE_A_GENERATOR = {"rand", "randn", "randint", "randperm", "normal_", "uniform_", "bernoulli_", "kaiming_uniform_"}


class _Redirect(TorchFunctionMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            # What torch's own dropout does on a CPU, which takes no generator.
            kept = 1 - kwargs["p"]
            return args[0] * torch.empty_like(args[0]).bernoulli_(kept, generator=self.generator).div_(kept)
        if getattr(function, "__name__", None) in TAKE_A_GENERATOR and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return function(*args, **kwargs)


def own_random_numbers(generator: torch.Generator) -> AbstractContextManager[Any]:
    """In this thread, torch's initializers and dropout draw from `generator`. It slows every call a little."""
    return _Redirect(generator)


def heads_dropout() -> AbstractContextManager[Any]:
    """Has transformers' modules draw from where the ops do."""
    return nullcontext() if (generator := own_generator()) is None else _Redirect(generator)


def checkpointed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Activation checkpointing. torch's would put the global generator back, and repeat no other."""
    if (generator := own_generator()) is None:
        return checkpoint(function, x, use_reentrant=False)
    contexts = nullcontext(), drawing_from(generator.clone_state())
    return checkpoint(function, x, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts)


class Draws:
    """Where a device's global generator stands now, so that what follows can be drawn again."""

    def __init__(self, device: torch.device) -> None:
        self.generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self.state = self.generator.get_state()

    def rewind(self) -> None:
        self.generator.set_state(self.state)

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """Afterwards the generator is where it was before."""
        before = self.generator.get_state()
        self.rewind()
        try:
            yield
        finally:
            self.generator.set_state(before)
