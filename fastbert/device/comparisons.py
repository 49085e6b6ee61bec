"""Runs each kernel beside its PyTorch reference and float64, in the forms and at the sizes that a job will launch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastbert_kernels as ops
from fastbert.device.work import Work
from fastbert_kernels import dropout, tuning
from fastbert_kernels.backend import ceil_div
from fastbert_kernels.blocks.block import Settings, flattened, mapped
from fastbert_kernels.blocks.fused_layer import Hidden, Layer, draw_seeds, run_layer
from fastbert_kernels.blocks.gradient_sink import GradientSink
from fastbert_kernels.blocks.reference_layer import PLAIN_OPS, ops_with_kernel_masks, reference_layer
from fastbert_kernels.cross_entropy import op as cross_entropy
from fastbert_kernels.cross_entropy import reference as cross_entropy_reference
from fastbert_kernels.embedding import reference as embedding_reference
from fastbert_kernels.layer_norm.launch import BACKWARD_PROGRAMS, row_tile
from fastbert_kernels.linear.launch import Save, gelu_linear_backward, linear_gelu
from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import CHUNK, Hyper, Piece, Shard
from fastbert_kernels.sequences import AttentionLayout, Rows
from fastbert_kernels.varlen_attention import flash
from fastbert_kernels.varlen_attention.launch import Attention

Errors = list[tuple[float, float]]
"""For each result, the kernel's relative error and PyTorch's, both against float64."""

SEED = 7
# Beyond these, float64 would take too much memory. A longer sequence is checked with fewer queries.
MOST_QUERIES, MOST_WORDS = 520, 32_770
# A persistent matmul's programs each take a second tile once there are this many values for each multiprocessor.
PERSISTENT_VALUES = 4 * 128 * 128


def relative_error(found: Tensor, truth: Tensor) -> float:
    return ((found.double() - truth.double()).norm() / truth.double().norm()).item()


def _errors(ours: Sequence[Tensor], theirs: Sequence[Tensor], truth: Sequence[Tensor]) -> Errors:
    """Rounding errs in all directions alike, so an error along the truth, which is a wrong scale, counts threefold."""
    errors = []
    for our, their, true in zip(ours, theirs, truth, strict=True):
        scale = ((our.double() * true.double()).sum() / true.double().square().sum()).item()
        errors.append((max(relative_error(our, true), 3 * abs(scale - 1)), relative_error(their, true)))
    return errors


class Comparisons:
    """Each method gives the errors of one check. Nothing is drawn from torch's global generators."""

    def __init__(self, work: Work) -> None:
        self.work, self.device, self.dtype = work, work.device, work.dtype
        self.stream_dtype = torch.float32 if work.autocast else work.dtype
        self.generator = self._new_generator()

    def all(self) -> dict[str, Callable[[], Errors]]:
        """Those that the work needs. A block's own ops come first, since a layer fails with any of them."""
        work = self.work
        checks: dict[str, Callable[[], Errors]] = {op: getattr(self, op) for op in work.block.ops}
        checks |= {"layer norm": self.layer_norm, "whole layers": self.layers, "embedding": self.embedding}
        checks |= {"masked-LM softmax": self.softmax} if work.masked_lm and work.training else {}
        return checks | {name: partial(self.optimizer, lamb=name == "lamb") for name in work.optimizers}

    def attention(self) -> Errors:
        """Among all rows, and for a few queries of each sequence, as in a last layer."""
        longest = self.work.longest
        lengths = [longest, min(longest, 131), min(longest, 19), 1]
        few, most = ([min(length, limit) for length in lengths] for limit in (70, MOST_QUERIES))
        forms = ((most, None), (few, lengths))
        return [error for mode in self._modes() for rows, keys in forms for error in self._attention(mode, rows, keys)]

    def _attention(self, training: bool, queries: list[int], keys: list[int] | None) -> Errors:
        width, heads, _ = self.work.shape
        layout = AttentionLayout(self.sequences(queries), self.sequences(keys or queries))
        rate, seed = self.work.attention_dropout_p if training and not flash.chosen() else 0.0, self._seed()
        q, grad = self.rows(2, sum(queries), width)
        kv = self.rows(sum(keys or queries), 2 * width)

        def by_autograd(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
            leaves = [x.to(dtype).detach().requires_grad_(training) for x in (q, kv)]
            split = leaves[0].unflatten(1, (heads, -1)), leaves[1].unflatten(1, (2, heads, -1))
            out = attend(*split, layout.queries, layout.keys, rate).flatten(1)
            if not training:
                return [out]
            grad_q, grad_kv = torch.autograd.grad(out, leaves, grad.to(dtype))
            return [out, grad_q, *grad_kv.chunk(2, 1), torch.cat([grad_q.sum(0), grad_kv.sum(0)])]

        def by_kernels() -> list[Tensor]:
            launches: Any = Attention(q if keys else torch.cat([q, kv], 1), kv if keys else None, layout, rate, heads)
            out, *saved = launches.forward(seed, training)
            if not training:
                return [out]
            *grads, bias_sums = launches.backward(grad, out, *saved, bias=True)
            return [
                out,
                *(part for x in grads if x is not None for part in x.split(width, 1)),
                bias_sums.sum((0, 1)),
            ]

        ours = by_autograd(ops.cross_attention, self.dtype) if flash.chosen() else by_kernels()
        plain = (ops_with_kernel_masks(seed) if rate else PLAIN_OPS).cross_attention
        return _errors(ours, by_autograd(plain, self.dtype), by_autograd(plain, torch.float64))

    def gelu(self) -> Errors:
        """The matmuls around GELU, for each of the things that forward can save."""
        width, _, inner = self.work.shape
        enough = PERSISTENT_VALUES * tuning.card(self.device).multiprocessors // inner
        x, grad = self.rows(2, min(self.work.tokens, enough) + 3, width)
        up, bias, down = self._matrix(inner, width), self.rows(inner) / 8, self._matrix(width, inner)

        def reference(dtype: torch.dtype) -> list[Tensor]:
            pre = F.linear(x.to(dtype), up.to(dtype), bias.to(dtype)).requires_grad_()
            (grad_pre,) = torch.autograd.grad(out := F.gelu(pre), pre, grad.to(dtype) @ down.to(dtype))
            return [out, grad_pre, grad_pre.sum(0), out]

        def by_kernels(save: Save) -> list[Tensor]:
            saved, out = linear_gelu(x, up, bias, save)
            if saved is None:
                return [out]
            grad_pre, sums, again = gelu_linear_backward(grad, down, saved, save)
            return [out, grad_pre, sums.sum((0, 1)), out if again is None else again]

        saves: Sequence[Save] = ("nothing", "slope", "input") if self.work.training else ("nothing",)
        theirs, truth = reference(self.dtype), reference(torch.float64)
        found = map(by_kernels, saves)
        return [error for ours in found for error in _errors(ours, theirs[: len(ours)], truth[: len(ours)])]

    def layer_norm(self) -> Errors:
        width = self.work.shape.width
        x, residual = self.rows(2, self._norm_rows(width), width)
        inputs = [x, *(tensor.to(self.stream_dtype) for tensor in (residual, *self.rows(2, width)))]
        plain = ops_with_kernel_masks(self._seed()).add_layer_norm
        return self._compare(lambda op, rate, *x: op(*x, dropout_p=rate), ops.add_layer_norm, plain, inputs)

    def embedding(self) -> Errors:
        width, sizes = self.work.embedding, (30, 9, 2)
        ids = [self._ids(size, self._norm_rows(width)) for size in sizes]
        inputs = [x.to(self.stream_dtype) for x in (*(self.rows(size, width) for size in sizes), *self.rows(2, width))]
        keep = dropout.kernel_mask(self._seed(), self.work.dropout_p, range(len(ids[0])), width)
        plain = partial(embedding_reference.embed_layer_norm, keep=keep)
        return self._compare(
            lambda op, rate, *x: op(ids, x[:3], *x[3:], dropout_p=rate), ops.embed_layer_norm, plain, inputs
        )

    def softmax(self) -> Errors:
        """In one chunk of rows, and in several."""
        vocabulary, width = min(self.work.vocabulary, MOST_WORDS), self.work.embedding
        labels = self._ids(vocabulary, min(self.work.tokens, 80))
        inputs = [self.rows(len(labels), width), self._matrix(vocabulary, width), self.rows(vocabulary)]

        def kernels(*arguments: Any) -> Tensor:
            chunks = len(labels), ceil_div(len(labels), 2)
            return torch.stack([cross_entropy.kernel_losses(*arguments, chunk=chunk) for chunk in chunks])

        def plain(*arguments: Any) -> Tensor:
            return torch.stack([cross_entropy_reference.row_losses(*arguments) for _ in range(2)])

        return self._compare(lambda op, _, *x: op(*x, labels, -100), kernels, plain, inputs, modes=[True])

    def layers(self) -> Errors:
        """Two that share their weights. The first saves less for backward, and the second computes only some rows."""
        work, lengths = self.work, [min(self.work.longest, length) for length in (150, 19, 64)]
        lengths = list(islice(cycle(lengths), 3 * ceil_div(self._norm_rows(work.shape.width), sum(lengths))))
        sequences, read = self.sequences(lengths), [ceil_div(length, 8) for length in lengths]
        rows = torch.cat(
            [start + torch.arange(n, device=self.device) for start, n in zip(sequences[0], read, strict=False)]
        )
        layouts = AttentionLayout.of(sequences), AttentionLayout.of(sequences, Rows(rows, self.sequences(read)))
        x, grad = (self.rows(count, work.shape.width).to(self.stream_dtype) for count in (sum(lengths), len(rows)))
        with dropout.drawing_from(self.generator):
            seeds = draw_seeds(work.block, [self.random_layer(dropping=True).settings] * 2, self.device)

        def by_kernels(layer: Layer, training: bool) -> list[Tensor]:
            hidden = Hidden(leaf := x.detach().requires_grad_(training))
            with torch.set_grad_enabled(training), torch.autocast(self.device.type, self.dtype, work.autocast):
                for depth, layout in enumerate(layouts):
                    hidden = run_layer(layer._replace(recompute=not depth), hidden, layout, seeds[depth])
            if not (training and layer.sink):
                return [hidden.x]
            hidden.x.backward(grad)
            return [hidden.x, leaf.grad, *layer.sink.tensors]  # type: ignore[list-item]

        def reference(layer: Layer, training: bool, dtype: torch.dtype) -> list[Tensor]:
            out, *weights = leaves = [
                t.to(dtype).detach().requires_grad_(training) for t in (x, *flattened(layer.weights))
            ]
            named = mapped(lambda _: weights.pop(0), layer.weights)
            with torch.autocast(self.device.type, self.dtype, work.autocast):
                for layout, own_seeds in zip(layouts, seeds, strict=True):
                    plain = [PLAIN_OPS if seed is None else ops_with_kernel_masks(seed) for seed in own_seeds]
                    out = reference_layer(layer.block, named, layer.settings, out, None, layout, plain)
            return [out, *(torch.autograd.grad(out, leaves, grad.to(dtype)) if training else ())]

        errors: Errors = []
        for training in self._modes():
            # FlashAttention draws masks of its own.
            layer = self.random_layer(dropping=training and not flash.chosen())
            theirs, truth = (reference(layer, training, dtype) for dtype in (self.stream_dtype, torch.float64))
            errors += _errors(by_kernels(layer, training), theirs, truth)
        return errors

    def optimizer(self, lamb: bool) -> Errors:
        """A third step, with the gradient clipped to half, beside the papers' formulas.

        The gradients are as small as a real run's, where `eps` matters. The second tensor does not decay.
        """
        # The largest tensor has enough chunks for the loop over them to repeat.
        size = min(ceil_div(self.work.vocabulary * self.work.embedding, CHUNK), 1100) * CHUNK + 8
        hyper, pieces = Hyper(0.1, 0.9, 0.99, 1e-6, 0.1), [Piece(0, size, 0, True), Piece(size, size + 808, 1, False)]
        weights, grad, mean, root = self.rows(4, size + 808)
        grad = grad * 2**-12
        start = [x.float() for x in (weights, mean.float() * 2**-13, (root.float().square() + 0.1) * 2**-28)]
        master, mean, variance = (x.clone() for x in start)
        shard, norm = Shard(master, mean, variance, weights.clone(), pieces), grad.double().norm()
        updates = torch.full((), 2, dtype=torch.float64, device=self.device)
        found = optimizer_step([shard], [grad], updates, hyper, max_norm=norm.item() / 2, lamb_tensors=2 * lamb)

        (before, *moments), clipped = (x.double() for x in start), grad.double() * norm / 2 / (norm + 1e-6)
        moments = [moments[0].lerp(clipped, 1 - hyper.beta1), moments[1].lerp(clipped.square(), 1 - hyper.beta2)]
        step = moments[0] / (1 - hyper.beta1**3) / ((moments[1] / (1 - hyper.beta2**3)).sqrt() + hyper.eps)
        step[:size] += hyper.weight_decay * before[:size]
        step[:size] *= before[:size].norm() / step[:size].norm() if lamb else 1
        ours = [*(before - master).split([size, 808]), mean, variance, found, shard.weights]
        truth = [*(hyper.lr * step).split([size, 808]), *moments, norm, master.to(self.dtype)]
        return _errors(ours, truth, truth)

    def random_layer(self, dropping: bool) -> Layer:
        """Its weights are near a trained model's. Wilder ones would magnify rounding, and fail a right kernel."""
        work = self.work

        def weight(name: str, shape: tuple[int, ...]) -> Tensor:
            values = self._matrix(*shape) * 0.7 if len(shape) == 2 else self.rows(*shape) / 8 + name.endswith("weight")
            return values.to(self.stream_dtype)

        shapes = [sublayer.shapes(work.shape) for sublayer in work.block.sublayers]
        weights = [own._make(map(weight, own._fields, own)) for own in shapes]
        head_size, rates = work.shape.width // work.shape.heads, (work.dropout_p, work.attention_dropout_p)
        settings = Settings(rates[0] * dropping, 1e-12, head_size, rates[1] * dropping)
        sink = GradientSink([torch.empty_like(x, dtype=torch.float32) for x in flattened(weights)], False, lambda: None)
        return Layer(work.block, weights, [settings] * len(weights), sink)

    def rows(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.generator).to(self.dtype)

    def sequences(self, lengths: Sequence[int]) -> ops.Sequences:
        return ops.Sequences(torch.tensor([0, *lengths], device=self.device).cumsum(0), max(lengths))

    def _matrix(self, rows: int, columns: int) -> Tensor:
        return self.rows(rows, columns) / columns**0.5

    def _ids(self, size: int, count: int) -> Tensor:
        return torch.randint(size, (count,), device=self.device, generator=self.generator)

    def _norm_rows(self, width: int) -> int:
        """Enough for the programs of a norm's backward to take a second tile, if the job's do."""
        return min(self.work.tokens, BACKWARD_PROGRAMS * row_tile(width)["ROWS"] * 5 // 4) + 3

    def _modes(self) -> list[bool]:
        """Whether it is training. A run that trains also evaluates."""
        return [False, True] if self.work.training else [False]

    def _new_generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(SEED)

    def _seed(self) -> Any:
        """What an op draws in `_compare`."""
        with dropout.drawing_from(self._new_generator()):
            return dropout.draw_seed(self.device, 1.0)

    def _compare(
        self, call: Callable[..., Tensor], kernel: Callable[..., Tensor], reference: Callable[..., Tensor],
        inputs: Sequence[Tensor], modes: Sequence[bool] = (),
    ) -> Errors:  # fmt: skip
        """Of `call(op, dropout rate, *inputs)`, in the output and in each gradient."""

        def run(op: Callable[..., Tensor], training: bool, exact: bool = False) -> list[Tensor]:
            leaves = [(x.double() if exact else x).detach().requires_grad_(training) for x in inputs]
            with dropout.drawing_from(self._new_generator()):
                out = call(op, self.work.dropout_p * training, *leaves)
            grad = torch.randn(out.shape, device=self.device, generator=self._new_generator().manual_seed(0))
            return [out, *(torch.autograd.grad(out, leaves, grad.to(self.dtype).to(out)) if training else ())]

        runs = (
            (run(kernel, mode), run(reference, mode), run(reference, mode, True)) for mode in modes or self._modes()
        )
        return [error for results in runs for error in _errors(*results)]
