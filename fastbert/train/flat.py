"""Keeps a model's parameters in a few flat ones: one for each layer, and one for the rest.

The optimizer and the collectives then have 13 tensors to handle, where BERT-base has 206. A layer's gradient is
complete as soon as backward leaves it, so its reduction overlaps the rest of backward.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbert.model.encoder import WeightHolder, layer_parameters
from fastbert.model.families import layers_of, parts_of
from fastbert_kernels.blocks.weights import GradientSink
from fastbert_kernels.blocks.whole import LayerWeights
from fastbert_kernels.optimizer.shard import ALIGNMENT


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
    """Owns `parameters`, which it takes out of `module`.

    Once `fix`ed, it lends the same views in every call, and gradients may go straight to a flat buffer. Otherwise, as
    under ZeRO-3, a call is what gathers the weights, and their gradient goes to `flat` through autograd.
    """

    def __init__(self, module: nn.Module, parameters: Sequence[Tensor], prefix: str, ranks: int) -> None:
        super().__init__()
        self.module, self.slots, self.size = module, list[Slot](), 0
        names: dict[Tensor, str] = {parameter: prefix + name for name, parameter in module.named_parameters()}
        slots = {}
        # Matrices first: Q, K and V then follow each other, and so do their biases.
        for parameter in sorted(parameters, key=lambda parameter: -parameter.ndim):
            start, self.size = self.size, self.size + _round_up(parameter.numel(), ALIGNMENT)
            slots[parameter] = Slot(names[parameter], parameter.shape, start, self.size)
        self.slots, self.lent = list(slots.values()), [slots[parameter] for parameter in parameters]
        self.size = _round_up(self.size, ALIGNMENT * ranks)
        self.flat = nn.Parameter(self.flatten({names[parameter]: parameter.detach() for parameter in parameters}))
        self.views: Sequence[Tensor] = ()
        self.sink: GradientSink | None = None

        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self.homes = [
            (owner, attribute, numbers[parameter])
            for owner in module.modules()
            for attribute, parameter in owner._parameters.items()
            if parameter is not None and parameter in numbers
        ]
        for owner, attribute, _ in self.homes:
            delattr(owner, attribute)
            vars(owner)[attribute] = None

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = tensors[self.slots[0].name].new_zeros(self.size)
        for slot in self.slots:
            slot.view(flat).copy_(tensors[slot.name])
        return flat

    def fix(self) -> None:
        """`flat` must not move after this."""
        self.views = [slot.view(self.flat.detach()) for slot in self.lent]

    def write_gradients_to(self, gradient: Tensor, accumulate: bool, on_written: Callable[[], None]) -> None:
        self.fix()
        self.sink = GradientSink([slot.view(gradient) for slot in self.lent], accumulate, on_written)


class FlatModel(FlatWeights):
    """Takes over a transformers model. `flat(function, *arguments)` then stands for `function(model, *arguments)`."""

    def __init__(self, model: Any, ranks: int) -> None:
        layers = layers_of(model.base_model)
        prefix = next(name for name, module in model.named_modules() if module is layers)
        if not all(parameter.requires_grad for parameter in layers.parameters()):
            raise ValueError("the engine trains whole layers, and this model has frozen weights in them")
        for depth, layer in enumerate(layers):
            layers[depth] = FlatLayer(layer, f"{prefix}.{depth}.", ranks)
        held = {layer.flat for layer in layers}
        super().__init__(model, [p for p in model.parameters() if p.requires_grad and p not in held], "", ranks)

    @property
    def units(self) -> list[FlatWeights]:
        """This one, then the layers."""
        return [module for module in self.modules() if isinstance(module, FlatWeights)]

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        views = self.sink.track(self.views) if self.sink else _Unflatten.apply(self.flat, self.lent)
        for owner, attribute, number in self.homes:
            vars(owner)[attribute] = views[number]
        try:
            return function(self.module, *arguments)
        finally:
            for owner, attribute, _ in self.homes:
                vars(owner)[attribute] = None


class FlatLayer(FlatWeights, WeightHolder):
    def __init__(self, layer: nn.Module, prefix: str, ranks: int) -> None:
        parameters = layer_parameters(parts_of(layer))
        super().__init__(layer, parameters, prefix, ranks)
        self.recompute = self.regather_for_backward = False
        weight, bias = self.lent[0], self.lent[3]
        # Q, K and V are lent as one matrix and one bias, unless alignment has left gaps between them.
        if bias.shape[0] % ALIGNMENT == 0:
            joined = [slot._replace(shape=torch.Size([3 * slot.shape[0], *slot.shape[1:]])) for slot in (weight, bias)]
            self.lent[:6] = joined

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.views:
            return function(LayerWeights(self.views, self.sink, self.recompute), *arguments)
        weights = LayerWeights(_Unflatten.apply(self.flat, self.lent), None, self.recompute)
        with self._saving_addresses() if self.regather_for_backward else contextlib.nullcontext():
            return function(weights, *arguments)

    @contextlib.contextmanager
    def _saving_addresses(self) -> Iterator[None]:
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
    """Views going forward, and one flat gradient going back."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, slots: list[Slot]) -> tuple[Tensor, ...]:
        ctx.slots, ctx.size = slots, len(flat)
        return tuple(slot.view(flat) for slot in slots)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        parts, end = [], 0
        for slot, grad in sorted(zip(ctx.slots, grads, strict=True), key=lambda pair: pair[0].start):
            parts += [grad.new_zeros(slot.start - end)] * (slot.start > end) + [grad.reshape(-1)]
            end = slot.start + grad.numel()
        return torch.cat([*parts, grads[0].new_zeros(ctx.size - end)]), None


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
