"""What this machine has, and whether each kernel is right on it: beside its reference, forward and backward."""

import logging
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

import fastbert_kernels as ops
from fastbert.errors import first_line, require
from fastbert.files import write_json
from fastbert_kernels import dropout, tuning
from fastbert_kernels.backend import backend_for, choice, dot_precision
from fastbert_kernels.blocks import reference as blocks_reference
from fastbert_kernels.blocks import whole
from fastbert_kernels.blocks.weights import GradientSink
from fastbert_kernels.cross_entropy import reference as cross_entropy_reference
from fastbert_kernels.embedding import reference as embedding_reference
from fastbert_kernels.layer_norm import reference as layer_norm_reference
from fastbert_kernels.linear.launch import Save, gelu_linear_backward, linear_gelu
from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import Hyper, Piece, Shard
from fastbert_kernels.varlen_attention import flash

log = logging.getLogger(__name__)

PACKAGES = ("fastbert", "torch", "triton", "transformers", "deepspeed", "liger-kernel", "flash-attn", "apex")
# One length takes attention's short backward and the other its long one.
LENGTHS = (19, 131)
TOKENS, SEED = sum(LENGTHS), 7
LOCK_WAIT_SECONDS = 300
Errors = list[tuple[float, float]]
"""For each result, the kernel's relative error and PyTorch's, both against float64."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"CPU ({model[1] if model else platform.machine()})"


def versions() -> dict[str, str]:
    """Of those packages that are installed."""
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        if distribution := next(iter(metadata.distributions(name=package)), None):
            found[package] = distribution.version
    if torch.cuda.is_available():
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found


def measures_itself(device: torch.device) -> bool:
    """Whether a run checks and tunes its kernels. FASTBERT_BACKEND=triton is an order to run them as they are."""
    return backend_for(device) == "triton" and choice("FASTBERT_BACKEND", "auto", "torch", "triton") == "auto"


@contextmanager
def updating_cache(device: torch.device) -> Iterator[None]:
    """Takes in what other processes found, and writes what this one finds. Ranks wait here, so only one measures."""
    path = tuning.cache_path(device)
    with ExitStack() as held:
        # Without the lock the worst case is measuring twice.
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=LOCK_WAIT_SECONDS))
        tuning.remember(device, tuning.read_cache(device))
        before = dict(tuning.remembered(device))
        yield
        try:
            if tuning.remembered(device) != before:
                write_json(path, tuning.remembered(device))
        except OSError as error:
            log.warning("%s. The next start will measure again, unless FASTBERT_CACHE names another folder", error)


def _seed(device: torch.device) -> None:
    """torch.manual_seed would reach the other devices too."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(SEED)
    else:
        torch.default_generator.manual_seed(SEED)


@contextmanager
def apart_from_the_run(device: torch.device) -> Iterator[None]:
    """Starts from a seed of its own, with gradients and no autocast, and puts the caller's random state back."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        _seed(device)
        yield


def relative_error(found: Tensor, truth: Tensor) -> float:
    return ((found.double() - truth.double()).norm() / truth.double().norm()).item()


def sequences_of(lengths: Sequence[int], device: torch.device) -> ops.Sequences:
    return ops.Sequences(torch.tensor([0, *lengths], device=device).cumsum(0), max(lengths))


class Sizes(NamedTuple):
    """What a model's kernels are compiled for."""

    width: int = 768
    heads: int = 12
    inner: int = 3072
    embedding: int = 768
    vocabulary: int = 30_522
    dropout: float = 0.1

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        # It imports transformers, which `fastbert doctor` does without.
        from fastbert.model.loading import inner_width

        width, rate = config.hidden_size, getattr(config, "attention_probs_dropout_prob", None)
        embedding, rate = getattr(config, "embedding_size", width), config.attention_dropout if rate is None else rate
        # A larger vocabulary would only make the check's float64 tables too large.
        return cls(
            width, config.num_attention_heads, inner_width(config), embedding, min(config.vocab_size, 32_770), rate
        )


class Verdict(NamedTuple):
    passed: bool
    detail: str


@dataclass
class KernelChecks:
    device: torch.device
    dtype: torch.dtype
    sizes: Sizes

    def all(self) -> dict[str, Callable[[], Errors]]:
        return {
            "attention": lambda: self.attention() + self.attention(rows=(3, 70)),
            "layer norm": self.layer_norm,
            "feed-forward": lambda: self.feed_forward() + self.gelu("slope") + self.gelu("input"),
            "whole layers": self.layers,
            "masked-LM softmax": self.softmax,
            "embedding": self.embedding,
            "AdamW": partial(self.optimizer, lamb=False),
            "LAMB": partial(self.optimizer, lamb=True),
        }

    def verdict(self, check: Callable[[], Errors]) -> Verdict:
        """A check that raises has failed, unless the memory ran out."""
        try:
            with apart_from_the_run(self.device):
                errors = check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Verdict(False, first_line(error))
        worst, pytorchs = torch.tensor(errors).amax(0).tolist()
        detail = f"relative error {worst:.1e}" + (f", PyTorch's {pytorchs:.1e}" if pytorchs else "")
        return Verdict(self.within_bounds(errors), detail)

    def within_bounds(self, errors: Errors) -> bool:
        """The floor covers results that PyTorch happens to round well. It also uses TF32 less than Triton does."""
        floor = 5e-3 if self.dtype == torch.float32 and dot_precision(self.dtype) == "tf32" else 1e-5
        return all(ours <= max(3 * theirs, floor) for ours, theirs in errors)

    def attention(self, rows: Sequence[int] | None = None) -> Errors:
        """With `rows`, only that many queries of each sequence, as in a last layer."""
        width, heads, rate, count = self.sizes.width, self.sizes.heads, self.sizes.dropout, sum(rows or LENGTHS)
        queries, keys = sequences_of(rows or LENGTHS, self.device), sequences_of(LENGTHS, self.device)
        inputs = [self._rows(count, width), *self._block_weights(3 * width, width)]
        inputs += [self._rows(TOKENS, width)] if rows else []
        masks = {"keep": self._mask(count, width)}
        if rate and not flash.chosen():
            masks["attention_keep"] = torch.stack([self._mask(count, max(LENGTHS), head) for head in range(heads)])
        # flash-attn draws a mask of its own.
        rates = {"attention_dropout_p": 0.0 if flash.chosen() else rate, "dropout_p": rate}

        def call(op: Callable[..., Tensor], x: Tensor, *rest: Tensor) -> Tensor:
            return op(
                x, ops.BlockWeights(*rest[:6]), queries, heads, context=(rest[6], keys) if rows else None, **rates
            )

        return self._compare(call, ops.attention_block, partial(blocks_reference.attention_block, **masks), inputs)

    def layer_norm(self) -> Errors:
        width = self.sizes.width
        return self._compare(
            lambda op, *x: op(*x[:4], x_bias=x[4], dropout_p=self.sizes.dropout),
            ops.add_layer_norm,
            partial(layer_norm_reference.add_layer_norm, keep=self._mask(TOKENS, width)),
            [*self._rows(2, TOKENS, width), *self._rows(3, width)],
        )

    def feed_forward(self) -> Errors:
        width, inner = self.sizes.width, self.sizes.inner
        return self._compare(
            lambda op, x, *weights: op(x, ops.BlockWeights(*weights), dropout_p=self.sizes.dropout),
            ops.feed_forward_block,
            partial(blocks_reference.feed_forward_block, keep=self._mask(TOKENS, width)),
            [self._rows(TOKENS, width), *self._block_weights(inner, inner)],
        )

    def gelu(self, save: Save) -> Errors:
        """The matmuls around GELU, for one of the things that forward can save."""
        x, grad = self._rows(2, TOKENS, self.sizes.width)
        up, bias, down, *_ = self._block_weights(self.sizes.inner, self.sizes.inner)

        def reference(dtype: torch.dtype) -> list[Tensor]:
            pre = F.linear(x.to(dtype), up.to(dtype), bias.to(dtype)).requires_grad_()
            out = F.gelu(pre)
            (grad_pre,) = torch.autograd.grad(out, pre, grad.to(dtype) @ down.to(dtype))
            return [out, grad_pre, grad_pre.sum(0), out]

        saved, out = linear_gelu(x, up, bias, save)
        assert saved is not None
        grad_pre, sums, again = gelu_linear_backward(grad, down, saved, save)
        ours = [out, grad_pre, sums.sum((0, 1)), out if again is None else again]
        return _errors(ours, reference(self.dtype), reference(torch.float64))

    def layers(self) -> Errors:
        """As training runs them: the later ones repeat the first one's launches, and gradients add up in fp32."""
        (width, heads, inner, *_), sequences = self.sizes, sequences_of((19, 13), self.device)
        x, grad = self._rows(2, 32, width)
        weights = [*self._block_weights(3 * width, width), *self._block_weights(inner, inner)]

        def reference(dtype: torch.dtype) -> list[Tensor]:
            out, *rest = leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, *weights)]
            for _ in range(3):
                out = blocks_reference.attention_block(out, ops.BlockWeights(*rest[:6]), sequences, heads)
                out = blocks_reference.feed_forward_block(out, ops.BlockWeights(*rest[6:]))
            return [out, *torch.autograd.grad(out, leaves, grad.to(dtype))]

        sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        layer = whole.LayerWeights(weights, GradientSink(sums, True, lambda: None))
        shared = whole.Pass(whole.FEWEST_TAPED_LAYERS, x)
        settings, layout = whole.LayerSettings(heads, 0.0, 0.0, 1e-12, 0.0, 1e-12), whole.Layout(sequences)
        out = leaf = x.detach().requires_grad_()
        for depth in range(3):
            out, _ = whole.encoder_layer(layer, settings, out, None, layout, shared, depth)
        out.backward(grad)
        assert leaf.grad is not None
        return _errors([out, leaf.grad, *sums], reference(self.dtype), reference(torch.float64))

    def softmax(self) -> Errors:
        vocabulary, width = self.sizes.vocabulary, self.sizes.embedding
        labels = self._ids(vocabulary)
        return self._compare(
            lambda op, *x: op(*x, labels, reduction="none"),
            ops.linear_cross_entropy,
            cross_entropy_reference.linear_cross_entropy,
            [self._rows(TOKENS, width), self._matrix(vocabulary, width), self._rows(vocabulary)],
        )

    def embedding(self) -> Errors:
        width, tables = self.sizes.embedding, (30, 9, 2)
        ids = [self._ids(size) for size in tables]
        return self._compare(
            lambda op, *x: op(ids, x[:3], *x[3:], dropout_p=self.sizes.dropout),
            ops.embed_layer_norm,
            partial(embedding_reference.embed_layer_norm, keep=self._mask(TOKENS, width)),
            [*(self._rows(size, width) for size in tables), *self._rows(2, width)],
        )

    def optimizer(self, lamb: bool) -> Errors:
        """A third step, with the gradient clipped to half, beside the papers' formulas."""
        size, hyper = 64 * self.sizes.width, Hyper(0.1, 0.9, 0.99, 1e-6, 0.1)
        weights, grad, mean, root = self._rows(4, size)
        start = [weights.double(), mean.double(), root.double().square() + 0.1]
        master, mean, variance = (x.float() for x in start)
        shard, norm = Shard(master, mean, variance, weights, [Piece(0, size, 0, True)]), grad.double().norm()
        updates = torch.full((), 2, dtype=torch.float64, device=self.device)
        found = optimizer_step([shard], [grad], updates, hyper, max_norm=norm.item() / 2, lamb_tensors=int(lamb))

        clipped = grad.double() / 2
        moments = [start[1].lerp(clipped, 1 - hyper.beta1), start[2].lerp(clipped.square(), 1 - hyper.beta2)]
        step = moments[0] / (1 - hyper.beta1**3) / ((moments[1] / (1 - hyper.beta2**3)).sqrt() + hyper.eps)
        step += hyper.weight_decay * start[0]
        step *= hyper.lr * (start[0].norm() / step.norm() if lamb else 1)
        ours, truth = [start[0] - master, mean, variance, found, weights], [step, *moments, norm, master.to(self.dtype)]
        return _errors(ours, truth, truth)

    def _rows(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def _matrix(self, rows: int, columns: int) -> Tensor:
        return self._rows(rows, columns) / columns**0.5

    def _block_weights(self, wide: int, inner: int) -> list[Tensor]:
        """Near a trained model's. Wilder ones would magnify rounding by chance, and fail a right kernel."""
        width = self.sizes.width
        in_bias, (out_bias, gain, shift) = self._rows(wide) / 8, self._rows(3, width) / 8
        return [self._matrix(wide, width), in_bias, self._matrix(width, inner) / 2, out_bias, 1 + gain, shift]

    def _ids(self, size: int) -> Tensor:
        return torch.randint(size, (TOKENS,), device=self.device)

    def _mask(self, rows: int, columns: int, head: int | None = None) -> Any:
        """What the first op after seeding will draw."""
        _seed(self.device)
        seed = dropout.draw_seed(self.device, self.sizes.dropout)
        return None if seed is None else dropout.kernel_mask(seed, self.sizes.dropout, range(rows), columns, head)

    def _compare(
        self, call: Callable[..., Tensor], kernel: Callable[..., Tensor], reference: Callable[..., Tensor],
        inputs: Sequence[Tensor],
    ) -> Errors:  # fmt: skip
        """In the output and in each gradient."""

        def run(op: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
            leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
            _seed(self.device)
            out = call(op, *leaves)
            grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(self.dtype).to(out)
            return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

        return _errors(run(kernel, self.dtype), run(reference, self.dtype), run(reference, torch.float64))


def _errors(ours: Sequence[Tensor], theirs: Sequence[Tensor], truth: Sequence[Tensor]) -> Errors:
    results = zip(ours, theirs, truth, strict=True)
    return [(relative_error(our, true), relative_error(their, true)) for our, their, true in results]


def require_checked_kernels(config: Any, device: torch.device, dtype: torch.dtype, optimizer_name: str | None) -> None:
    """Stops a run whose kernels are wrong on this card. Call it with the run's candidates pinned.

    Only passes are remembered: a failure may be the machine's, such as a missing C compiler, and be mended.
    """
    if not measures_itself(device):
        return
    checks = KernelChecks(device, dtype, Sizes.of(config))
    setting = [dtype, dot_precision(dtype), *checks.sizes, tuning.pinned_now(), tuning.matmul_order(), flash.chosen()]
    needed = {
        name: check
        for name, check in checks.all().items()
        if name not in ("AdamW", "LAMB") or name.lower() == optimizer_name
    }

    def unchecked() -> list[str]:
        return [name for name in needed if tuning.remembered(device).get(f"checked {name} {setting}") is not True]

    if not unchecked():
        return
    with updating_cache(device):
        if unchecked():
            log.info("Checking the kernels on %s, once for this model's sizes", device_name(device))
        verdicts = {name: checks.verdict(needed[name]) for name in unchecked()}
        tuning.remember(device, {f"checked {name} {setting}": True for name in verdicts if verdicts[name].passed})
    failures = "; ".join(f"{name}: {detail}" for name, (passed, detail) in verdicts.items() if not passed)
    require(
        not failures,
        f"kernels failed their check on {device_name(device)} ({failures}). "
        "To train without them, put FASTBERT_BACKEND=torch before the same command",
    )
