"""A whole encoder layer as one autograd node, which is what keeps the host ahead of the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbert_kernels.autograd import backward_follows, refuse_second_order
from fastbert_kernels.backend import compute_dtype, use_triton
from fastbert_kernels.blocks import launch
from fastbert_kernels.blocks.op import attention_block, feed_forward_block
from fastbert_kernels.blocks.weights import BlockWeights, GradientSink
from fastbert_kernels.dropout import Seeds
from fastbert_kernels.sequences import Rows, Sequences
from fastbert_kernels.sums import finish_sums
from fastbert_kernels.varlen_attention import flash

JOINED = 2 * len(BlockWeights._fields)
# Which of the joined weights are matmuls' operands.
OPERANDS = (0, 1, 2, 6, 7, 8)


class LayerSettings(NamedTuple):
    heads: int
    attention_rate: float
    """Of the dropout on attention's probabilities."""
    first_rate: float
    first_eps: float
    second_rate: float
    second_eps: float
    """The dropout and the norm that end each half."""


class LayerWeights(NamedTuple):
    tensors: Sequence[Tensor]
    """The BlockWeights of both halves. Either they are contiguous and of one type, or Q's, K's and V's weights and
    then their biases stand in place of the first two."""
    sink: GradientSink | None = None
    """Where their gradients go, if autograd does not track them."""
    recompute: bool = False
    """Save a third less for backward, which then computes GELU's output and the second half's input again."""


class Layout(NamedTuple):
    sequences: Sequences
    rows: Rows | None = None
    """The only rows whose output is wanted."""
    keys: Rows | None = None
    """The only rows that are attended to."""

    @property
    def queried(self) -> Sequences:
        return self.sequences if self.rows is None else self.rows.sequences

    @property
    def attended(self) -> Sequences:
        return self.sequences if self.keys is None else self.keys.sequences

    def select(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows that ask, and those that answer if they are not the same."""
        if self.rows is None and self.keys is None:
            return x, None
        return _take(x, self.rows), _take(x, self.keys)


def _take(x: Tensor, rows: Rows | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows.indices)


_Call = tuple[Layout, LayerWeights, LayerSettings, Sequence[Tensor | None]]


def encoder_layer(
    weights: LayerWeights, settings: LayerSettings, x: Tensor, x_low: Tensor | None, layout: Layout, seeds: Seeds,
    depth: int,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`attention_block`, then `feed_forward_block`.

    Under autocast the output also comes in 16 bits, and the next layer spares a cast if it gets that as `x_low`.
    """
    sink, kernels = weights.sink, use_triton(x) and not flash.chosen()
    if sink and not (kernels and len(weights.tensors) == JOINED and (x.requires_grad or not torch.is_grad_enabled())):
        weights = LayerWeights(sink.track(weights.tensors), None, weights.recompute)
    if not kernels:
        return _in_two_blocks(weights.tensors, settings, x, layout), None
    drops = settings.attention_rate or settings.first_rate or settings.second_rate
    call = (layout, weights, settings, seeds.of_layer(depth, x.device) if drops else (None, None))
    tracked = () if weights.sink else weights.tensors
    if backward_follows(x, *tracked):
        return _Layer.apply(call, x_low, x, *tracked)
    return _forward(call, x_low, x, training=False)[:2]


def _in_two_blocks(tensors: Sequence[Tensor], settings: LayerSettings, x: Tensor, layout: Layout) -> Tensor:
    if len(tensors) > JOINED:
        tensors = [torch.cat(list(tensors[:3])), torch.cat(list(tensors[3:6])), *tensors[6:]]
    x, tokens = layout.select(x)
    x = attention_block(
        x,
        BlockWeights(*tensors[:6]),
        layout.queried,
        settings.heads,
        context=None if tokens is None else (tokens, layout.attended),
        attention_dropout_p=settings.attention_rate,
        dropout_p=settings.first_rate,
        eps=settings.first_eps,
    )
    return feed_forward_block(x, BlockWeights(*tensors[6:]), dropout_p=settings.second_rate, eps=settings.second_eps)


def _operands(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Joined weights, with the matmuls' operands in `dtype`. Joining and casting are one launch together."""
    ready, apart = list(map(Tensor.contiguous, tensors[-JOINED:])), len(tensors) > JOINED
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    if apart and tensors[0].dtype == dtype:
        ready[:2] = torch.cat(tensors[:3]), torch.cat(tensors[3:6])  # type: ignore[arg-type]
    elif apart:
        rows, width = tensors[0].shape
        ready[:2] = tensors[0].new_empty((3 * rows, width), dtype=dtype), tensors[3].new_empty(3 * rows, dtype=dtype)
        targets += (*ready[0].chunk(3), *ready[1].chunk(3))
        sources += tensors[:6]
    for index in OPERANDS:
        if (source := ready[index]).dtype != dtype:
            ready[index] = torch.empty_like(source, dtype=dtype)
            targets.append(ready[index])
            sources.append(source)
    if targets:
        torch._foreach_copy_(targets, sources)
    return ready


def _forward(call: _Call, x_low: Tensor | None, x: Tensor, training: bool) -> tuple[Any, ...]:
    """The output, its copy in the matmuls' type if that differs, and what backward needs."""
    layout, (weights, sink, recompute), (heads, attention_rate, first_rate, first_eps, rate, eps), seeds = call
    dtype, x = compute_dtype(weights[0]), x.contiguous()
    if len(weights) > JOINED or weights[0].dtype != dtype:
        weights = _operands(weights, dtype)
    middle_low = out_low = None
    if x.dtype == dtype:
        x, tokens = layout.select(x)
        x_low = x
    else:
        x_low, tokens = layout.select(x.to(dtype) if x_low is None else x_low)
        x, middle_low, out_low = _take(x, layout.rows), torch.empty_like(x_low), torch.empty_like(x_low)
    middle, *first = launch.attend(
        x, x_low, tokens, *weights[:6], *layout.queried, *layout.attended, heads, attention_rate, first_eps, first_rate,
        seeds[0], training, narrow_out=middle_low,
    )  # fmt: skip
    middle_low = middle if middle_low is None else middle_low
    out, *second = launch.feed_forward(
        middle, middle_low, *weights[6:], eps, rate, seeds[1], training,
        save="input" if recompute else "slope", narrow_out=out_low,
    )  # fmt: skip
    return out, out_low, (x_low, tokens, None if recompute else middle_low, *second, *first, *(() if sink else weights))


def _unselect(grad_rows: Tensor, grad_tokens: Tensor | None, layout: Layout, count: int) -> Tensor:
    """The gradient of all `count` rows, from those of the two results of `select`."""
    if grad_tokens is None:
        return grad_rows
    grad_tokens, rows, keys = grad_tokens.to(grad_rows.dtype), layout.rows, layout.keys
    if keys is not None:
        total = grad_rows if rows is None else grad_rows.new_zeros((count, grad_rows.shape[1]))
        grad_tokens = total.index_add_(0, keys.indices, grad_tokens)
    return grad_tokens if rows is None else grad_tokens.index_add_(0, rows.indices, grad_rows)


def _new_gradients(like: Tensor, kinds: Sequence[tuple[Any, torch.dtype]], needed: Sequence[bool]) -> list[Any]:
    """For joined weights, in the parameters' own types. A frozen matrix gets None, which spares its matmul."""
    if len(kinds) > JOINED:
        joined = [((3 * shape[0], *shape[1:]), dtype) for shape, dtype in (kinds[0], kinds[3])]
        kinds, needed = [*joined, *kinds[6:]], [any(needed[:3]), *needed[5:]]
    return [
        like.new_empty(shape, dtype=dtype) if need or len(shape) == 1 else None
        for (shape, dtype), need in zip(kinds, needed, strict=True)
    ]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x_low: Tensor | None, x: Tensor, *_: Tensor) -> Any:
        out, out_low, saved = _forward(call, x_low, x, training=True)
        # ZeRO-3 frees a layer's weights until backward, so only their types and shapes may stay here.
        layout, (tensors, sink, recompute), settings, seeds = call
        kept = tensors if sink else [(tensor.shape, tensor.dtype) for tensor in tensors]
        ctx.call = layout, kept, sink, recompute, settings, seeds, x.shape[0]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if out_low is not None:
            ctx.mark_non_differentiable(out_low)
        return out, out_low

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Any, ...]:  # type: ignore[override]
        refuse_second_order()
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        layout, kept, sink, recompute, settings, seeds, count = ctx.call
        saved = ctx.saved_tensors
        (x_low, tokens, middle_low), second, first, weights = saved[:3], saved[3:7], saved[7:14], saved[14:] or kept
        targets = sink.tensors if sink else _new_gradients(grad, kept, ctx.needs_input_grad[3:])
        accumulate = bool(sink and sink.accumulate)
        unfinished: list[Any] = []
        if recompute:
            middle_low = torch.addcmul(weights[5], first[0], weights[4]).to(x_low.dtype)

        (grad,) = launch.feed_forward_backward(
            grad.contiguous(), middle_low, weights[6], weights[8], weights[10], settings.second_rate, seeds[1], *second,
            save="input" if recompute else "slope",
            into=launch.WeightGradients(targets[6:], accumulate, unfinished),
        )  # fmt: skip
        grad_x, grad_tokens = launch.attend_backward(
            grad, x_low, tokens, weights[0], weights[2], weights[4], *layout.queried, *layout.attended, settings.heads,
            settings.attention_rate, settings.first_rate, seeds[0], *first,
            into=launch.WeightGradients(targets[:6], accumulate, unfinished),
        )  # fmt: skip
        finish_sums(unfinished, accumulate)
        grad_x = _unselect(grad_x, grad_tokens, layout, count)

        if sink:
            sink.on_written()
            return None, None, grad_x
        if len(kept) > JOINED:
            targets[:2] = *((None,) * 3 if targets[0] is None else targets[0].chunk(3)), *targets[1].chunk(3)
        return None, None, grad_x, *targets
