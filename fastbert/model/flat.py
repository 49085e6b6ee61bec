"""Keeps a model's parameters in a few flat ones: one for each layer, and one for the rest.

DeepSpeed pays a hook, a copy and a collective for each parameter that it sees, and BERT-base has 206.
A layer's gradient is complete as soon as backward leaves it, so reduction still overlaps backward.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastbert.model.families import layers_of
from fastbert_kernels.optimizer.shard import ALIGNMENT

Result = TypeVar("Result")


class Slot(NamedTuple):
    """Where one of transformers' parameters lies in a flat one."""

    name: str
    shape: torch.Size
    start: int
    end: int
    """Rounded up to the alignment, as the next start is."""

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.shape.numel()].view(self.shape)


class FlatWeights(nn.Module):
    """Owns the trainable parameters of `module`, which has them back, as views, only during a call.

    A call is also what makes ZeRO-3 gather them.
    """

    def __init__(self, module: nn.Module, prefix: str, ranks: int) -> None:
        super().__init__()
        self.module, self.slots, self.size = module, list[Slot](), 0
        self.regather_for_backward = False
        found = [(name, p) for name, p in module.named_parameters() if p.requires_grad and not name.endswith(".flat")]
        # Matrices first: Q, K and V then follow each other, and so do their biases.
        found.sort(key=lambda entry: -entry[1].ndim)
        for name, parameter in found:
            start, self.size = self.size, self.size + _round_up(parameter.numel(), ALIGNMENT)
            self.slots.append(Slot(prefix + name, parameter.shape, start, self.size))
        self.size = _round_up(self.size, ALIGNMENT * ranks)
        self.flat = nn.Parameter(self.flatten({prefix + name: parameter.detach() for name, parameter in found}))

        numbers = {parameter: number for number, (_, parameter) in enumerate(found)}
        self.places = [
            (owner, attribute, numbers[parameter])
            for owner in module.modules()
            for attribute, parameter in owner._parameters.items()
            if parameter in numbers
        ]
        for owner, attribute, _ in self.places:
            delattr(owner, attribute)
            vars(owner)[attribute] = None

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = tensors[self.slots[0].name].new_zeros(self.size)
        for slot in self.slots:
            slot.view(flat).copy_(tensors[slot.name])
        return flat

    def forward(self, function: Callable[..., Result], *arguments: Any) -> Result:
        views = _Unflatten.apply(self.flat, self.slots)
        for owner, attribute, number in self.places:
            vars(owner)[attribute] = views[number]
        try:
            with self._saving_places() if self.regather_for_backward else contextlib.nullcontext():
                return function(self.module, *arguments)
        finally:
            for owner, attribute, _ in self.places:
                vars(owner)[attribute] = None

    @contextlib.contextmanager
    def _saving_places(self) -> Iterator[None]:
        """Save for backward where a weight lies. A saved view would keep ZeRO-3's gathered copy alive."""
        storage, offset = self.flat.untyped_storage().data_ptr(), self.flat.storage_offset()

        def pack(tensor: Tensor) -> Any:
            if tensor.untyped_storage().data_ptr() != storage:
                return tensor.detach()
            return tensor.shape, tensor.stride(), tensor.storage_offset() - offset

        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            shape, stride, start = saved
            return self.flat.detach().as_strided(shape, stride, self.flat.storage_offset() + start)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


class _Unflatten(torch.autograd.Function):
    """Views going forward, and one concatenation going back."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, slots: list[Slot]) -> tuple[Tensor, ...]:
        ends = [*(slot.start for slot in slots[1:]), len(flat)]
        ctx.gaps = [end - slot.start - slot.shape.numel() for slot, end in zip(slots, ends, strict=True)]
        return tuple(slot.view(flat) for slot in slots)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        parts = []
        for grad, gap in zip(grads, ctx.gaps, strict=True):
            parts += [grad.reshape(-1), grad.new_zeros(gap)] if gap else [grad.reshape(-1)]
        return torch.cat(parts), None


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def flatten_model(model: Any, ranks: int) -> FlatWeights:
    """Take over a transformers BERT. `flat(function, *arguments)` then stands for `function(model, *arguments)`."""
    layers = layers_of(model.base_model)
    prefix = next(name for name, module in model.named_modules() if module is layers)
    for depth, layer in enumerate(layers):
        layers[depth] = FlatWeights(layer, f"{prefix}.{depth}.", ranks)
    return FlatWeights(model, "", ranks)


def call_with_weights(module: nn.Module, function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(module, *arguments)`, whether or not the module's parameters have been flattened."""
    return module(function, *arguments) if isinstance(module, FlatWeights) else function(module, *arguments)
