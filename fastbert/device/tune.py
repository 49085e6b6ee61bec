"""Times each op's candidates on this card at a model's sizes, and keeps the fastest that is right."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbert.device.checks import (
    Errors,
    KernelChecks,
    Sizes,
    apart_from_the_run,
    measures_itself,
    sequences_of,
    updating_cache,
)
from fastbert_kernels import EncoderLayer, Sequences, dropout, tuning
from fastbert_kernels.backend import backend_for, ceil_div
from fastbert_kernels.linear.launch import gelu_linear_backward, linear_gelu
from fastbert_kernels.tuning import Problem
from fastbert_kernels.varlen_attention import flash
from fastbert_kernels.varlen_attention.launch import MOST_KEYS, Attention

log = logging.getLogger(__name__)

Work = Callable[[], object]
Timings = dict[str, float | str]
"""By candidate, the default first: its seconds, or why it was left out."""

# Tuning takes about a minute and may gain a twentieth.
REPAYING_SECONDS = 20 * 60
ROUNDS, REPEATS = 9, 4
# About ten milliseconds, in which the host queues the work to be timed.
HEAD_START_CYCLES = 20_000_000

# An estimate, for when nothing has been measured.
LAYER_HOST_SECONDS = 2e-3
# A step's host has more to do than its layers, and it does not work at an even pace.
HOST_MARGIN = 2
FILLING_TOKENS = 16_384


def device_seconds(works: Mapping[str, Work]) -> dict[str, float]:
    """Medians. The works take turns, so that a card's changing clock is fair to all."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(ROUNDS):
        for name, work in works.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(HEAD_START_CYCLES)
            start.record()
            for _ in range(REPEATS):
                work()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / 1000 / REPEATS)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


class Trial(NamedTuple):
    """An op on fixed inputs of full size."""

    forward: Callable[[], Any]
    """Gives the output, and then what it saved."""
    backward: Callable[..., Any]
    """Takes all of those. Gives the input's gradient and the bias gradient's partial sums."""

    def results(self) -> list[Tensor]:
        out, *_ = forward = self.forward()
        grad, sums = self.backward(*forward)
        results = [out.clone(), grad.clone(), sums.sum(1)]
        # The next candidate gets this memory, and must not find right answers in it.
        for tensor in (*forward, grad, sums):
            if tensor is not None and tensor.is_floating_point():
                tensor.fill_(math.nan)
        return results


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """By the largest difference, in which one wrong tile among thousands still shows."""
    tolerance = max(4 * torch.finfo(found[0].dtype).eps, 5e-3)
    return all((a - b).abs().max() <= tolerance * b.abs().max() for a, b in zip(found, expected, strict=True))


class Tuner:
    """The ops of one layer at the sizes of one pass, on random values."""

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype, tokens: int, seq_len: int) -> None:
        self.sizes, self.device, self.dtype, self.tokens, self.seq_len = sizes, device, dtype, tokens, seq_len
        self.checks, self.count = KernelChecks(device, dtype, sizes), ceil_div(tokens, seq_len)
        gelu = ((sizes.width, sizes.inner), tokens.bit_length())
        attention = ((sizes.width // sizes.heads, seq_len > MOST_KEYS), (self.count * sizes.heads).bit_length())
        ops = {"gelu": gelu} | ({} if flash.chosen() else {"attention": attention})
        self.problems = [Problem(f"{op} {way}", dtype, *ops[op]) for op in ops for way in ("forward", "backward")]

    def choices(self) -> dict[str, str]:
        """From the cache, or else the defaults."""
        return {problem.op: tuning.unpinned_choice(problem, self.device) for problem in self.problems}

    def untuned(self) -> list[Problem]:
        return [problem for problem in self.problems if tuning.measured(problem, self.device) is None]

    def tune(self, again: bool = False) -> dict[str, Timings]:
        """By op, for those that the cache lacks. A backward is timed after the forward that won."""
        results = {}
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1), updating_cache(self.device):
            for problem in self.problems if again else self.untuned():
                log.info("Tuning %s", problem.op)
                with apart_from_the_run(self.device), tuning.pinned(self.choices()):
                    results[problem.op] = timings = self._time(problem)
                if right := {name: seconds for name, seconds in timings.items() if not isinstance(seconds, str)}:
                    tuning.remember(self.device, {tuning.cache_key(problem): min(right, key=right.__getitem__)})
            if results and not self.untuned():
                self._measure_graph_tokens()
        return results

    def _time(self, problem: Problem) -> Timings:
        """A candidate must match the reference on a few rows, and at full size the first candidate that did."""
        gelu = problem.op.startswith("gelu")
        check = partial(self.checks.gelu, "slope") if gelu else self.checks.attention
        trial, others = self._gelu() if gelu else self._attention(), self.choices()
        expected: list[Tensor] = []

        def both_checks() -> Errors:
            errors = check()
            if not self.checks.within_bounds(errors):
                return errors
            found = trial.results()
            expected[:] = expected or found
            if not _agree(found, expected):
                raise ArithmeticError("its results differ at full size")
            return errors

        def under(name: str, work: Callable[[], Any]) -> Any:
            with tuning.pinned(others | {problem.op: name}):
                return work()

        judge = partial(self.checks.verdict, both_checks)
        verdicts = {name: under(name, judge) for name in tuning.offered(problem, self.device)}
        right, work = [name for name in verdicts if verdicts[name].passed], trial.forward
        if right and problem.op.endswith("backward"):
            work = partial(trial.backward, *trial.forward())
        seconds = device_seconds({name: partial(under, name, work) for name in right})
        return {name: seconds.get(name, f"failed: {verdict.detail}") for name, verdict in verdicts.items()}

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def _gelu(self) -> Trial:
        width, inner = self.sizes.width, self.sizes.inner
        x, bias = self._random(self.tokens, width), self._random(inner)
        up, down = self._random(inner, width) / width**0.5, self._random(width, inner) / inner**0.5
        return Trial(
            lambda: linear_gelu(x, up, bias, "slope")[::-1],
            lambda _, saved: gelu_linear_backward(x, down, saved, "slope")[:2],
        )

    def _sequences(self, count: int) -> tuple[Sequences, int]:
        """Half of them are full. Real batches are ragged, which does not slow all candidates alike."""
        lengths = [max(1, self.seq_len * quarters // 4) for quarters in islice(cycle([4, 1, 4, 3]), count)]
        return sequences_of(lengths, self.device), sum(lengths)

    def _attention(self) -> Trial:
        (sequences, tokens), (width, heads, *_), rate = self._sequences(self.count), self.sizes, self.sizes.dropout
        attention = partial(Attention, self._random(tokens, 3 * width), None, sequences, sequences, rate, heads)
        grad, seed = self._random(tokens, width), dropout.draw_seed(self.device, rate)
        return Trial(
            lambda: attention().forward(seed, True),
            lambda out, log_sums, keep: attention().backward(grad, out, log_sums, keep, bias=True)[::2],
        )

    def _measure_graph_tokens(self) -> None:
        """A layer's time on the host, against its time on the device for each token of a batch that fills the card."""
        sizes = self.sizes

        def layer_pass(sequences: Sequences, tokens: int) -> Work:
            x = self._random(tokens, sizes.width).requires_grad_()
            return lambda: torch.autograd.grad(layer(x, *sequences), [x, *layer.parameters()], x.detach())

        with apart_from_the_run(self.device), tuning.pinned(self.choices()):
            rates = {"dropout_p": sizes.dropout, "attention_dropout_p": sizes.dropout}
            layer = EncoderLayer(sizes.width, sizes.heads, sizes.inner, **rates).to(self.device, self.dtype)
            sequences, tokens = self._sequences(ceil_div(max(self.tokens, FILLING_TOKENS), self.seq_len))
            small, large = layer_pass(*self._sequences(1)), layer_pass(sequences, tokens)
            large()
            host = []
            for _ in range(ROUNDS * REPEATS):
                torch.cuda.synchronize()
                start = time.perf_counter()
                small()
                host.append(time.perf_counter() - start)
            found = round(HOST_MARGIN * statistics.median(host) * tokens / device_seconds({"layer": large})["layer"])
        tuning.remember(self.device, {_graph_key(sizes, self.dtype): found})


def _graph_key(sizes: Sizes, dtype: torch.dtype) -> str:
    return f"graph tokens {dtype} {[sizes.width, sizes.heads, sizes.inner]}"


def graph_tokens(config: Any, device: torch.device, dtype: torch.dtype) -> int:
    """The tokens in a training pass below which the device would wait for the host: as measured, or else estimated."""
    if device.type != "cuda":
        return 0
    sizes = Sizes.of(config)
    found = tuning.remembered(device).get(_graph_key(sizes, dtype))
    estimate = LAYER_HOST_SECONDS / tuning.token_seconds(sizes.width, sizes.inner, device, dtype)
    return found if isinstance(found, int) else round(estimate)


def choices_for_run(
    config: Any, device: torch.device, dtype: torch.dtype, tokens_a_pass: int, seq_len: int, passes_in_run: int
) -> dict[str, str]:
    """The candidates for `tuning.pinned`: as cached, after tuning if the run is long enough to repay it."""
    if backend_for(device) != "triton":
        return {}
    tuner = Tuner(Sizes.of(config), device, dtype, tokens_a_pass, seq_len)
    layer_seconds = tokens_a_pass * tuning.token_seconds(tuner.sizes.width, tuner.sizes.inner, device, dtype)
    seconds = passes_in_run * config.num_hidden_layers * layer_seconds
    if measures_itself(device) and seconds >= REPAYING_SECONDS and tuner.untuned():
        try:
            tuner.tune()
        except torch.OutOfMemoryError:
            log.warning("Too little free memory to tune the kernels, so their defaults run")
        torch.cuda.empty_cache()
    return tuner.choices()
