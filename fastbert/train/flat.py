"""Keeps a model's parameters in a few flat ones: one for each layer, and one for the rest.

The optimizer and the collectives then have 13 tensors to handle, where BERT-base has 206. A layer's gradient is
complete as soon as backward leaves it, so its reduction overlaps the rest of backward.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbert.model.bert import WeightHolder
from fastbert.model.families import family_of, layers_of, parts_of
from fastbert_kernels.blocks.block import Block, Weights, flattened, mapped, pieces_of
from fastbert_kernels.blocks.fused_layer import Hidden, Layer, run_layer
from fastbert_kernels.blocks.gradient_sink import GradientSink
from fastbert_kernels.optimizer.shard import ALIGNMENT
from fastbert_kernels.sequences import AttentionLayout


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

    Once `fix`ed, it gives the same views in every call, and gradients may go straight to a flat buffer. Otherwise, as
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
        self.slots, self.view_slots = list(slots.values()), [slots[parameter] for parameter in parameters]
        self.size = _round_up(self.size, ALIGNMENT * ranks)
        self.flat = nn.Parameter(self.flatten({names[parameter]: parameter.detach() for parameter in parameters}))
        self.views: Sequence[Tensor] = ()
        self.sink: GradientSink | None = None

        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self.owners = [
            (owner, attribute, numbers[parameter])
            for owner in module.modules()
            for attribute, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in numbers
        ]
        for owner, attribute, _ in self.owners:
            delattr(owner, attribute)
            vars(owner)[attribute] = None

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = tensors[self.slots[0].name].new_zeros(self.size)
        for slot in self.slots:
            slot.view(flat).copy_(tensors[slot.name])
        return flat

    def fix(self) -> None:
        """`flat` must not move after this."""
        self.views = [slot.view(self.flat.detach()) for slot in self.view_slots]

    def write_gradients_to(self, gradient: Tensor, accumulate: bool, on_written: Callable[[], None]) -> None:
        self.fix()
        self.sink = GradientSink([slot.view(gradient) for slot in self.view_slots], accumulate, on_written)


class FlatModel(FlatWeights):
    """Takes over a transformers model. `flat(function, *arguments)` then stands for `function(model, *arguments)`."""

    def __init__(self, model: Any, ranks: int) -> None:
        layers = layers_of(model.base_model)
        prefix = next(name for name, module in model.named_modules() if module is layers)
        if not all(parameter.requires_grad for parameter in layers.parameters()):
            raise ValueError("the engine trains whole layers, and this model has frozen weights in them")
        for depth, layer in enumerate(layers):
            layers[depth] = FlatLayer(family_of(model).block, layer, f"{prefix}.{depth}.", ranks)
        held = {layer.flat for layer in layers}
        super().__init__(model, [p for p in model.parameters() if p.requires_grad and p not in held], "", ranks)
        self.layers: list[FlatLayer] = list(layers)  # type: ignore[arg-type]

    @property
    def units(self) -> list[FlatWeights]:
        return [self, *self.layers]

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        for unit in self.units:
            if unit.sink:
                unit.sink.begin_pass()
        views = self.sink.track(self.views) if self.sink else _Unflatten.apply(self.flat, self.view_slots)
        for owner, attribute, number in self.owners:
            vars(owner)[attribute] = views[number]
        try:
            return function(self.module, *arguments)
        finally:
            for owner, attribute, _ in self.owners:
                vars(owner)[attribute] = None


class FlatLayer(FlatWeights, WeightHolder):
    def __init__(self, block: Block, layer: nn.Module, prefix: str, ranks: int) -> None:
        weights: list[Weights] = parts_of(layer).weights()
        super().__init__(layer, flattened(weights), prefix, ranks)
        self.parts = parts_of(layer)
        self.block, self.recompute, self.regather_for_backward = block, False, False
        slots = iter(self.view_slots)
        self.view_slots = []

        def number(slot: Slot) -> int:
            self.view_slots.append(slot)
            return len(self.view_slots) - 1

        def numbers(weight: Any) -> Any:
            """Q, K and V are one view, unless alignment has left gaps between them."""
            pieces = [next(slots) for _ in pieces_of(weight)]
            if len(pieces) > 1 and any(piece.start + piece.shape.numel() < piece.end for piece in pieces):
                return tuple(map(number, pieces))
            rows = sum(piece.shape[0] for piece in pieces)
            return number(pieces[0]._replace(shape=torch.Size([rows, *pieces[0].shape[1:]])))

        self.view_numbers = [named._make(map(numbers, named)) for named in weights]
        self.stacked = len(self.view_slots) == sum(map(len, weights))
        self.weights: Sequence[Weights] = ()

    def fix(self) -> None:
        super().fix()
        self.weights = mapped(self.views.__getitem__, self.view_numbers)

    def forward(self, settings: Any, hidden: Hidden, layout: AttentionLayout, seeds: Any) -> Hidden:
        if self.weights:
            layer = Layer(self.block, self.weights, settings, self.sink, self.recompute, self.stacked)
            return run_layer(layer, hidden, layout, seeds)
        weights = mapped(_Unflatten.apply(self.flat, self.view_slots).__getitem__, self.view_numbers)
        with self._saving_addresses() if self.regather_for_backward else contextlib.nullcontext():
            return run_layer(Layer(self.block, weights, settings, None, self.recompute), hidden, layout, seeds)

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
