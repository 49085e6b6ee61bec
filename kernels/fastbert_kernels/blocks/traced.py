"""The fused sublayers as operators that torch.compile can trace. An operator takes and gives no records and no None."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from fastbert_kernels.autograd import refuse_second_order
from fastbert_kernels.blocks.block import SUBLAYERS, Block, Call, Gradients, Inputs, Settings, Weights
from fastbert_kernels.sequences import AttentionLayout, Sequences
from fastbert_kernels.sums import finish_sums


def _call(cu_seqlens: Sequence[Tensor], longest: Sequence[int], settings: Any, seed: Any, training: bool) -> Call:
    layout = AttentionLayout(Sequences(cu_seqlens[0], longest[0]), Sequences(cu_seqlens[1], longest[1]))
    return Call(Settings(*settings), layout, seed, "traced" if training else "nothing")


def _without_none(like: Tensor, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """No kernel gives booleans, so those can stand for None."""
    return [like.new_empty(0, dtype=torch.bool) if tensor is None else tensor for tensor in tensors]


def _forward(
    x: Tensor, context: Tensor | None, weights: list[Tensor], x_half: Tensor, cu_seqlens: list[Tensor],
    seed: Tensor | None, name: str, longest: Sequence[int], settings: Sequence[Number], training: bool,
) -> list[Tensor]:  # fmt: skip
    sublayer, call = SUBLAYERS[name], _call(cu_seqlens, longest, settings, seed, training)
    out, saved = sublayer.forward(Inputs(x, x_half, context), sublayer.weights(*weights), call, None)
    return _without_none(x, [out, *(saved if training else ())])


def _backward(
    grad: Tensor, saved: list[Tensor], context: Tensor | None, weights: list[Tensor], x_half: Tensor,
    cu_seqlens: list[Tensor], seed: Tensor | None, name: str, longest: Sequence[int], settings: Sequence[Number],
) -> list[Tensor]:  # fmt: skip
    sublayer, call = SUBLAYERS[name], _call(cu_seqlens, longest, settings, seed, True)
    kept = sublayer.saved(*(None if tensor.dtype == torch.bool else tensor for tensor in saved))
    grads = Gradients(sublayer.weights(*map(torch.empty_like, weights)), False, [])
    found = sublayer.backward(grad, x_half, context, sublayer.weights(*weights), call, kept, grads)
    finish_sums(grads.unfinished)
    return _without_none(grad, [*found, *grads.of])


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, context, weights, x_half, cu_seqlens, seed, *ctx.constants, _ = inputs
    ctx.weights = len(weights)
    ctx.save_for_backward(context, x_half, seed, *cu_seqlens, *weights, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    refuse_second_order()
    context, x_half, seed, cu_queries, cu_keys, *rest = ctx.saved_tensors
    inputs = (context, rest[: ctx.weights], x_half, [cu_queries, cu_keys], seed, *ctx.constants)
    grad_x, grad_context, *grad_weights = _backward_op(grads[0].contiguous(), rest[ctx.weights :], *inputs)
    return grad_x, None if context is None else grad_context, grad_weights, None, [None, None], *[None] * 5


_forward_op = torch.library.custom_op("fastbert::sublayer", _forward, mutates_args=())
_backward_op = torch.library.custom_op("fastbert::sublayer_backward", _backward, mutates_args=())
_forward_op.register_fake(_forward)
_backward_op.register_fake(_backward)
_forward_op.register_autograd(_differentiate, setup_context=_save)


def traced_layer(
    block: Block, layer: Sequence[Weights], calls: Sequence[Call], x: Tensor, context: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The casts are left to the compiler. `dtype` is the matmuls'."""
    if context is None:
        x, context = calls[0].layout.select(x)
    x, context = x.contiguous(), None if context is None else context.to(dtype).contiguous()
    for sublayer, weights, (settings, layout, seed, save) in zip(block.sublayers, layer, calls, strict=True):
        stacked = [torch.cat(weight) if type(weight) is tuple else weight.contiguous() for weight in weights]
        named = zip(sublayer.weights._fields, stacked, strict=True)
        operands = [weight.to(dtype) if name in sublayer.operands else weight for name, weight in named]
        cu_seqlens = [layout.queries.cu_seqlens, layout.keys.cu_seqlens]
        constants = (sublayer.name, [layout.queries.max_seqlen, layout.keys.max_seqlen], [*settings], save != "nothing")
        x, context = _forward_op(x, context, operands, x.detach().to(dtype), cu_seqlens, seed, *constants)[0], None
    return x
