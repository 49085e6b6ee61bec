"""A whole encoder layer as one autograd node, which is what keeps the host ahead of the device."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import attrgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbert_kernels.autograd import backward_follows, refuse_second_order
from fastbert_kernels.backend import compute_dtype, use_triton
from fastbert_kernels.blocks import launch
from fastbert_kernels.blocks.op import attention_block, feed_forward_block
from fastbert_kernels.blocks.weights import BlockWeights, GradientSink
from fastbert_kernels.sequences import Rows, Sequences
from fastbert_kernels.sums import Unfinished, finish_sums
from fastbert_kernels.tape import Tape, untaped
from fastbert_kernels.tuning import token_seconds
from fastbert_kernels.varlen_attention import flash

JOINED = 2 * len(BlockWeights._fields)
# Which of the joined weights are matmuls' operands.
OPERANDS = (0, 1, 2, 6, 7, 8)
# With fewer, recording a tape costs more than repeating it saves.
FEWEST_TAPED_LAYERS = 4
# About what a layer costs the host more if it cannot repeat one.
UNTAPED_SECONDS = 5e-4
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")
# torch.compile's check that tensors have the classes, types, devices, sizes, strides and need for gradients of others.
_Guards: Any = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]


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


def picking_rows_pays(skipped: int, layers: int, up_weight: Tensor) -> bool:
    """Whether leaving rows out of a layer saves the device more than the host loses, which then has no tape for it."""
    inner, width = up_weight.shape
    saved = skipped * token_seconds(width, inner, up_weight.device, compute_dtype(up_weight))
    return layers < FEWEST_TAPED_LAYERS or saved > UNTAPED_SECONDS


class _Form(NamedTuple):
    """All that a layer's launches depend on, but for the values and addresses of its tensors."""

    settings: LayerSettings
    recompute: bool
    dtype: torch.dtype
    shapes: tuple[torch.Size, ...]
    dtypes: tuple[torch.dtype, ...]
    """Of the weights."""


class _Way(NamedTuple):
    """How a layer runs."""

    form: _Form
    training: bool
    tape: Tape | None
    forward: Callable[..., Sequence[Any]]


class Pass:
    """What the layers of one pass through an encoder share: a draw of dropout seeds, and tapes of their launches."""

    def __init__(self, layers: int, x: Tensor) -> None:
        self.layers, self.seeds = layers, tuple[Tensor, ...]()
        self.kernels = use_triton(x) and not flash.chosen()
        self.tapes: dict[Any, Tape] = {}
        self.last: tuple[Any, ...] = (None, None, None)

    def seeds_of(self, depth: int, x: Tensor) -> Sequence[Tensor]:
        """One for each half."""
        if not self.seeds:
            # Rows of 16 bytes, since Triton would compile each kernel again for a seed of another alignment.
            self.seeds = torch.randint(1 << 62, (2 * self.layers, 2), device=x.device).unbind()
        return self.seeds[2 * depth : 2 * depth + 2]

    def tape(self, kind: Any) -> Tape:
        """For the calls of one `kind`, which do the same to their inputs."""
        return self.tapes.get(kind) or self.tapes.setdefault(kind, Tape())

    def erase_tapes(self) -> None:
        """Autograd keeps a pass for as long as the caller keeps its loss, and the tapes hold memory."""
        for tape in self.tapes.values():
            tape.erase()

    def way(
        self, settings: LayerSettings, recompute: bool, tracked: bool, layout: Layout, x: Tensor, *weights: Tensor
    ) -> _Way:
        """A layer that is like the last taped one is known as such by a single call."""
        choices = (settings, recompute, tracked, layout.rows is None, len(weights), torch.is_grad_enabled())
        last_choices, guards, way = self.last
        if choices == last_choices and guards.check(x, *weights) and _is_aligned((x, *weights)):
            return way
        shapes, dtypes = tuple(map(_SHAPE, weights)), tuple(map(_DTYPE, weights))
        form = _Form(settings, recompute, compute_dtype(weights[0]), shapes, dtypes)
        training = backward_follows(x, *(weights if tracked else ()))
        forward = partial(_forward, form, layout, training)
        if self.layers < FEWEST_TAPED_LAYERS or layout.rows is not None or not _is_usual((x, *weights)):
            return _Way(form, training, None, partial(untaped, forward))
        tape = self.tape((form, x.dtype, x.device, training))
        way = _Way(form, training, tape, partial(tape, forward))
        self.last = choices, _Guards(x, *weights, dynamic_dims_sizes=None, dynamic_dims_strides=None), way
        return way


def encoder_layer(
    weights: LayerWeights, settings: LayerSettings, x: Tensor, x_low: Tensor | None, layout: Layout, shared: Pass,
    depth: int,
) -> Sequence[Any]:  # fmt: skip
    """`attention_block`, then `feed_forward_block`. Returns the output and, under autocast, its copy in 16 bits.

    The next layer spares a cast if it gets that copy as `x_low`.
    """
    (tensors, sink, recompute), kernels = weights, shared.kernels
    if sink and not (kernels and len(tensors) == JOINED and (x.requires_grad or not torch.is_grad_enabled())):
        tensors, sink = sink.track(tensors), None
    if not kernels:
        return _in_two_blocks(tensors, settings, x, layout), None
    drops = settings.attention_rate or settings.first_rate or settings.second_rate
    seeds, x = shared.seeds_of(depth, x) if drops else (None, None), x.contiguous()
    form, training, tape, forward = shared.way(settings, recompute, not sink, layout, x, *tensors)
    x_low = None if x.dtype == form.dtype else x.detach().to(form.dtype) if x_low is None else x_low
    if not tape:
        tensors = [tensor.contiguous() for tensor in tensors]
    if not training:
        return forward(x, x_low, *seeds, *tensors)
    call = (forward, shared, depth, tape, form, layout, seeds, sink, tensors if sink else ())
    return _Layer.apply(call, x_low, x, *(() if sink else tensors))


def _is_aligned(tensors: Sequence[Tensor]) -> bool:
    return not reduce(or_, map(Tensor.data_ptr, tensors)) & 15


def _is_usual(tensors: Sequence[Tensor]) -> bool:
    plain = set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}
    return plain and all(map(Tensor.is_contiguous, tensors)) and _is_aligned(tensors)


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


def _thirds(joined: Tensor | None) -> Sequence[Any]:
    """Twice as quick as `chunk`."""
    return (None,) * 3 if joined is None else joined.split_with_sizes([joined.shape[0] // 3] * 3)


def _operands(tensors: Sequence[Tensor], form: _Form) -> list[Tensor]:
    """Joined weights, with the matmuls' operands in their type. Joining and casting are one launch together."""
    ready, apart, dtype = list(tensors[-JOINED:]), len(tensors) > JOINED, form.dtype
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    if apart:
        rows, width = form.shapes[0]
        ready[:2] = tensors[0].new_empty((3 * rows, width), dtype=dtype), tensors[3].new_empty(3 * rows, dtype=dtype)
        targets += (*_thirds(ready[0]), *_thirds(ready[1]))
        sources += tensors[:6]
    for index in OPERANDS:
        if (source := ready[index]).dtype != dtype:
            ready[index] = torch.empty_like(source, dtype=dtype)
            targets.append(ready[index])
            sources.append(source)
    if targets:
        torch._foreach_copy_(targets, sources)
    return ready


def _forward(
    form: _Form, layout: Layout, training: bool, x: Tensor, x_low: Any, first_seed: Any, second_seed: Any, *weights: Any
) -> Sequence[Any]:
    """The output, its copy in the matmuls' type if that differs, and in training what backward needs."""
    heads, attention_rate, first_rate, first_eps, rate, eps = form.settings
    operands, middle_low, out_low = _operands(weights, form), None, None
    if x_low is None:
        x, tokens = layout.select(x)
        x_low = x
    else:
        x_low, tokens = layout.select(x_low)
        x, middle_low, out_low = _take(x, layout.rows), torch.empty_like(x_low), torch.empty_like(x_low)
    arguments: tuple[Any, ...] = (x, x_low, tokens, *operands[:6], *layout.queried, *layout.attended, heads)
    arguments += (attention_rate, first_eps, first_rate, first_seed, training)
    middle, *first = launch.attend(*arguments, narrow_out=middle_low)
    first = first if training else []
    middle_low = middle if middle_low is None else middle_low
    arguments = (middle, middle_low, *operands[6:], eps, rate, second_seed, training)
    out, *second = launch.feed_forward(*arguments, save="input" if form.recompute else "slope", narrow_out=out_low)
    if not training:
        return out, out_low
    return out, out_low, x_low, tokens, None if form.recompute else middle_low, *second, *first, *operands


def _backward(
    form: _Form, layout: Layout, count: int, accumulate: bool, needed: Sequence[bool], grad: Tensor, first_seed: Any,
    second_seed: Any, x_low: Tensor, tokens: Any, middle_low: Any, *rest: Any,
) -> Sequence[Any]:  # fmt: skip
    """x's gradient, and the weights' too unless `rest` ends with tensors for them."""
    second, first, weights, given = rest[:4], rest[4:11], rest[11 : 11 + JOINED], rest[11 + JOINED :]
    targets, settings = list(given) or _new_gradients(grad, form, needed), form.settings
    unfinished: list[Unfinished] = []
    if form.recompute:
        middle_low = torch.addcmul(weights[5], first[0], weights[4]).to(x_low.dtype)
    (grad,) = launch.feed_forward_backward(
        grad, middle_low, weights[6], weights[8], weights[10], settings.second_rate, second_seed, *second,
        save="input" if form.recompute else "slope", into=launch.WeightGradients(targets[6:], accumulate, unfinished),
    )  # fmt: skip
    grad_x, grad_tokens = launch.attend_backward(
        grad, x_low, tokens, weights[0], weights[2], weights[4], *layout.queried, *layout.attended, settings.heads,
        settings.attention_rate, settings.first_rate, first_seed, *first,
        into=launch.WeightGradients(targets[:6], accumulate, unfinished),
    )  # fmt: skip
    finish_sums(unfinished, accumulate)
    if len(form.shapes) > JOINED:
        targets[:2] = *_thirds(targets[0]), *_thirds(targets[1])
    return _unselect(grad_x, grad_tokens, layout, count), *(() if given else targets)


def _unselect(grad_rows: Tensor, grad_tokens: Tensor | None, layout: Layout, count: int) -> Tensor:
    """The gradient of all `count` rows, from those of the two results of `select`."""
    if grad_tokens is None:
        return grad_rows
    grad_tokens, rows, keys = grad_tokens.to(grad_rows.dtype), layout.rows, layout.keys
    if keys is not None:
        total = grad_rows if rows is None else grad_rows.new_zeros((count, grad_rows.shape[1]))
        grad_tokens = total.index_add_(0, keys.indices, grad_tokens)
    return grad_tokens if rows is None else grad_tokens.index_add_(0, rows.indices, grad_rows)


def _new_gradients(like: Tensor, form: _Form, needed: Sequence[bool]) -> list[Any]:
    """For joined weights, in the parameters' own types. A frozen matrix gets None, which spares its matmul."""
    kinds: list[tuple[Any, torch.dtype]] = list(zip(form.shapes, form.dtypes, strict=True))
    if len(kinds) > JOINED:
        kinds[:6] = [((3 * shape[0], *shape[1:]), dtype) for shape, dtype in (kinds[0], kinds[3])]
        needed = [any(needed[:3]), *needed[5:]]
    vectors = {}
    # An allocation costs the host more than a view does.
    for dtype in {dtype for shape, dtype in kinds if len(shape) == 1}:
        sizes = [shape[0] for shape, own in kinds if len(shape) == 1 and own == dtype]
        vectors[dtype] = iter(like.new_empty(sum(sizes), dtype=dtype).split_with_sizes(sizes))
    return [
        next(vectors[dtype]) if len(shape) == 1 else like.new_empty(shape, dtype=dtype) if need else None
        for (shape, dtype), need in zip(kinds, needed, strict=True)
    ]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x_low: Tensor | None, x: Tensor, *tracked: Tensor) -> Any:
        forward, *ctx.call, seeds, sink, untracked = call
        out, out_low, *saved = forward(x, x_low, *seeds, *tracked, *untracked)
        ctx.seeds, ctx.sink, ctx.count, ctx.untracked = seeds, sink, x.shape[0], untracked
        ctx.save_for_backward(*(saved[:-JOINED] if sink else saved))
        ctx.set_materialize_grads(False)
        if out_low is not None:
            ctx.mark_non_differentiable(out_low)
        return out, out_low

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Any, ...]:  # type: ignore[override]
        refuse_second_order()
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        (shared, depth, tape, form, layout), sink, needed = ctx.call, ctx.sink, ctx.needs_input_grad[3:]
        grad, accumulate = grad.contiguous(), bool(sink and sink.accumulate)
        backward = partial(_backward, form, layout, ctx.count, accumulate, needed)
        tensors = (*ctx.seeds, *ctx.saved_tensors, *ctx.untracked, *(sink.tensors if sink else ()))
        run = shared.tape((tape, accumulate, needed)) if tape and _is_usual((grad,)) else untaped
        gradients = run(backward, grad, *tensors)
        if not (depth and ctx.needs_input_grad[2]):
            shared.erase_tapes()
        if sink:
            sink.on_written()
        return None, None, *gradients
