"""Runs a layer of any block: on the kernels as one autograd node, or else by `reference_layer.py`.

What a layer computes and saves is its block's business: BERT's is in `bert/fused.py`. This file casts the weights,
picks the rows, strings the sublayers together, and hands the gradients on. One node keeps the host ahead of the GPU.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbert_kernels.autograd import backward_follows, refuse_second_order
from fastbert_kernels.backend import backend_for, compute_dtype, use_triton
from fastbert_kernels.blocks.block import (
    Block,
    Call,
    Gradients,
    Inputs,
    Settings,
    Weights,
    flattened,
    mapped,
    pieces_of,
)
from fastbert_kernels.blocks.gradient_sink import GradientSink
from fastbert_kernels.blocks.reference_layer import PLAIN_OPS, PUBLIC_OPS, reference_layer
from fastbert_kernels.blocks.traced import traced_layer
from fastbert_kernels.dropout import random_integers
from fastbert_kernels.launch import copy_each
from fastbert_kernels.sequences import AttentionLayout
from fastbert_kernels.sums import Unfinished, finish_sums
from fastbert_kernels.varlen_attention import flash


class Layer(NamedTuple):
    """One layer of a model. `weights` and `settings` have an entry for each of the block's sublayers."""

    block: Block
    weights: Sequence[Weights]
    settings: Sequence[Settings]
    sink: GradientSink | None = None
    """Where the weights' gradients go, if autograd does not track them."""
    recompute: bool = False
    """Save a third less for backward, which then computes it again."""
    ready: bool = False
    """Whether the weights are known to be stacked, dense and of one type."""


class Hidden(NamedTuple):
    """The residual stream between layers, [rows, width]."""

    x: Tensor
    x_half: Tensor | None = None
    """Under autocast, its copy in 16 bits, if the layer before has left one. That spares the next layer a cast."""


def runs_fused(device: torch.device) -> bool:
    return backend_for(device) == "triton" and not flash.chosen()


def draw_seeds(
    block: Block, layers: Sequence[Sequence[Settings]], device: torch.device
) -> Sequence[Sequence[Tensor | None]]:
    """For each sublayer of each layer of a pass, in one launch. The reference draws for itself."""
    count, drops = len(block.sublayers), [x.dropout_p or x.attention_dropout_p for layer in layers for x in layer]
    if not (any(drops) and runs_fused(device)):
        return [[None] * count] * len(layers)
    # Rows of 16 bytes, since Triton would compile each kernel again for a seed of another alignment.
    seeds = random_integers(0, 1 << 62, (count * len(layers), 2), device).unbind()
    return [seeds[first : first + count] for first in range(0, len(seeds), count)]


def run_layer(
    layer: Layer, hidden: Hidden, layout: AttentionLayout, seeds: Sequence[Tensor | None] = (),
    context: Tensor | None = None,
) -> Hidden:  # fmt: skip
    """Keys and values come from `context` if it is given, and otherwise from the rows that `layout` picks."""
    (block, weights, settings, sink, recompute, ready), x = layer, hidden.x
    kernels = use_triton(x)
    fused = kernels and not flash.chosen()
    if sink and not (fused and ready):
        # The fused backward writes a stacked weight's gradient whole, and a sink with its pieces has no room for that.
        tracked = iter(sink.track(flattened(weights)))
        weights, sink = mapped(lambda _: next(tracked), weights), None
    if not fused:
        ops = [PUBLIC_OPS if kernels else PLAIN_OPS] * len(weights)
        return Hidden(reference_layer(block, weights, settings, x, context, layout, ops))

    seeds = seeds or draw_seeds(block, [settings], x.device)[0]
    tensors = flattened(weights) if torch.is_grad_enabled() and not sink else []
    training = torch.is_grad_enabled() and (sink is not None or backward_follows(x, context, *tensors))
    save: Any = "nothing" if not training else "input" if recompute else "slope"
    calls = [Call(setting, layout, seeds[n], save) for n, setting in enumerate(settings)]
    first = pieces_of(weights[0][0])[0]
    dtype = compute_dtype(first)
    if torch.compiler.is_compiling():
        return Hidden(traced_layer(block, weights, calls, x, context, dtype))
    run = _Run(block, calls, dtype, sink, ready and dtype is first.dtype)
    if not training:
        return _forward(run, _operands(run, weights), x, hidden.x_half, context)[0]
    if sink and not x.requires_grad:
        x = x.detach().requires_grad_()
    return Hidden(*_Node.apply(run, weights, hidden.x_half, x, context, *tensors))


class _Run(NamedTuple):
    block: Block
    calls: list[Call]
    dtype: torch.dtype
    """Of the matmuls."""
    sink: GradientSink | None
    ready: bool


class _Kept(NamedTuple):
    """What backward has of a sublayer."""

    x_half: Tensor | None
    """None if it is to be computed again."""
    context: Tensor | None
    weights: Weights
    saved: Any


def _operands(run: _Run, layer: Sequence[Weights]) -> Sequence[Weights]:
    """The weights as the kernels take them: stacked, dense, and the matmuls' in their type. It takes one launch."""
    if run.ready:
        return layer
    operands, targets, sources, dtype = [], list[Tensor](), list[Tensor](), run.dtype
    for sublayer, weights in zip(run.block.sublayers, layer, strict=True):
        ready = []
        for name, weight in zip(weights._fields, weights, strict=True):
            if type(weight) is tuple:
                rows, *columns = weight[0].shape
                ready.append(whole := weight[0].new_empty(len(weight) * rows, *columns, dtype=dtype))
                targets += whole.split_with_sizes([rows] * len(weight))
                sources += weight
            elif weight.dtype is not dtype and name in sublayer.operands:
                ready.append(whole := torch.empty_like(weight.contiguous(), dtype=dtype))
                targets.append(whole)
                sources.append(weight)
            else:
                ready.append(weight.contiguous())
        operands.append(weights._make(ready))
    if targets:
        copy_each(targets, sources)
    return operands


def _forward(
    run: _Run, layer: Sequence[Weights], x: Tensor, x_half: Tensor | None, context: Tensor | None
) -> tuple[Hidden, list[_Kept]]:
    x, layout, autocast = x.contiguous(), run.calls[0].layout, x.dtype != run.dtype
    x_half, selected = layout.select(x if not autocast else x.to(run.dtype) if x_half is None else x_half)
    context = selected if context is None else context.to(run.dtype).contiguous()
    inputs = Inputs(layout.take_queries(x) if autocast else x_half, x_half, context)
    kept: list[_Kept] = []
    for sublayer, weights, call in zip(run.block.sublayers, layer, run.calls, strict=True):
        out_half = torch.empty_like(x_half) if autocast else None
        out, saved = sublayer.forward(inputs, weights, call, out_half)
        if call.save != "nothing":
            kept.append(_Kept(None if kept and call.save == "input" else inputs.x_half, inputs.context, weights, saved))
        # At inference this frees what the sublayer made, before the next one runs.
        inputs, saved = Inputs(out, out if out_half is None else out_half), None
    return Hidden(out, out_half), kept


def _backward(
    run: _Run, kept: Sequence[_Kept], grad: Tensor, targets: Sequence[Weights], accumulate: bool
) -> tuple[Tensor, Tensor | None]:
    """Fills `targets`. Returns the gradients of the first sublayer's x and context."""
    sublayers, unfinished = run.block.sublayers, list[Unfinished]()
    for n in reversed(range(len(sublayers))):
        x_half, context, weights, saved = kept[n]
        if x_half is None:
            x_half = sublayers[n - 1].output_again(kept[n - 1].saved, kept[n - 1].weights).to(run.dtype)
        grads = Gradients(targets[n], accumulate, unfinished)
        grad, grad_context = sublayers[n].backward(grad, x_half, context, weights, run.calls[n], saved, grads)
    finish_sums(unfinished, accumulate)
    return grad, grad_context


def _new_gradients(
    operands: Sequence[Tensor], originals: Sequence[tuple[torch.dtype, int]], needed: Sequence[bool]
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """One for each operand, in its parameters' type, and the pieces of those that autograd takes.

    A frozen matrix gets None, which spares its matmul.
    """
    wholes: list[Tensor | None] = []
    pieces: list[Tensor | None] = []
    for operand, (dtype, count) in zip(operands, originals, strict=True):
        wanted = operand.ndim == 1 or any(needed[len(pieces) : len(pieces) + count])
        wholes.append(whole := torch.empty_like(operand, dtype=dtype) if wanted else None)
        pieces += (
            [whole] * count
            if whole is None or count == 1
            else whole.split_with_sizes([whole.shape[0] // count] * count)
        )
    return wholes, pieces


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: _Run, weights: Sequence[Weights], x_half: Tensor | None, x: Tensor, context: Tensor | None,
        *tracked: Tensor,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        hidden, kept = _forward(run, _operands(run, weights), x, x_half, context)
        ctx.run, ctx.rows, ctx.has_context = run, x.shape[0], context is not None
        ctx.save_for_backward(*[t for own in kept for t in (own.x_half, own.context, *own.weights, *own.saved)])
        if run.sink:
            ctx.first_use = run.sink.use()
        else:
            ctx.originals = [(pieces[0].dtype, len(pieces)) for own in weights for pieces in map(pieces_of, own)]
        ctx.set_materialize_grads(False)
        if hidden.x_half is not None:
            ctx.mark_non_differentiable(hidden.x_half)
        return hidden.x, hidden.x_half

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_second_order()
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        run, tensors = ctx.run, iter(ctx.saved_tensors)
        sublayers, sink = run.block.sublayers, run.sink
        kept = [
            _Kept(next(tensors), next(tensors), _next(sublayer.weights, tensors), _next(sublayer.saved, tensors))
            for sublayer in sublayers
        ]
        if sink:
            wholes, pieces = sink.tensors, list[Tensor | None]()
        else:
            operands = [operand for own in kept for operand in own.weights]
            wholes, pieces = _new_gradients(operands, ctx.originals, ctx.needs_input_grad[5:])
        remaining = iter(wholes)
        targets = [_next(sublayer.weights, remaining) for sublayer in sublayers]
        grad_x, grad_context = _backward(run, kept, grad.contiguous(), targets, bool(sink and sink.adds))
        if sink:
            sink.written(ctx.first_use)
        if not ctx.has_context:
            grad_x, grad_context = run.calls[0].layout.unselect(grad_x, grad_context, ctx.rows), None
        return None, None, None, grad_x, grad_context, *pieces


def _next(record: Any, tensors: Any) -> Any:
    """A named tuple of the next few."""
    return record._make(islice(tensors, len(record._fields)))
