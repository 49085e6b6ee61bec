"""Times a layer with each op's candidates on this GPU, at a job's sizes, and keeps the fastest that is right."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import cycle, islice

import torch

from fastbert.device.checks import apart_from_the_caller, measures_itself, updating_cache, verdict
from fastbert.device.comparisons import Comparisons
from fastbert.device.machine import Phases, device_seconds
from fastbert.device.work import Work
from fastbert_kernels import dropout, tuning
from fastbert_kernels.backend import backend_for, ceil_div
from fastbert_kernels.blocks.fused_layer import Hidden, draw_seeds, run_layer
from fastbert_kernels.sequences import AttentionLayout
from fastbert_kernels.tuning import Problem

log = logging.getLogger(__name__)

Timings = dict[str, float | str]
"""By candidate, the default first: a layer's seconds with it, or why it was left out."""

# Tuning takes about a minute and may gain a twentieth.
REPAYING_SECONDS = 20 * 60
ROUNDS = 25
# The host's time for a training step of BERT-base, over its layers: the slower of those that `python -m benchmarks
# host` has measured.
LAYER_HOST_SECONDS = 6e-4
# A step's host has more to do than its layers: the embeddings, the heads and the optimizer.
HOST_MARGIN = 1.5
FILLING_TOKENS = 16_384


def median_seconds(passes: Mapping[str, Phases]) -> dict[str, float]:
    """On the device. The passes take turns, so that a GPU's changing clock is fair to all."""
    rounds = [[sum(device_seconds(phases)) for phases in passes.values()] for _ in range(ROUNDS)]
    return dict(zip(passes, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _layer_pass(work: Work, sequences: int) -> tuple[Phases, int]:
    """A layer's forward and backward as training runs them, and their tokens.

    Half of the sequences are full. Real batches are ragged, which does not slow all candidates alike.
    """
    inputs = Comparisons(work)
    lengths = [max(1, work.longest * quarters // 4) for quarters in islice(cycle([4, 1, 4, 3]), sequences)]
    layer, layout = inputs.random_layer(dropping=True), AttentionLayout.of(inputs.sequences(lengths))
    x = inputs.rows(sum(lengths), work.shape.width)
    with dropout.drawing_from(inputs.generator):
        (seeds,) = draw_seeds(work.block, [layer.settings], work.device)

    def phases() -> Iterator[object]:
        yield run_layer(layer, Hidden(x), layout, seeds).x.backward(x)

    return phases, len(x)


def choices(work: Work) -> dict[str, str]:
    """From the cache, or else the defaults."""
    return {problem.op: tuning.unpinned_choice(problem, work.device) for problem in work.problems()}


def untuned(work: Work) -> list[Problem]:
    return [problem for problem in work.problems() if tuning.measured(problem, work.device) is None]


def tune(work: Work, again: bool = False) -> dict[str, Timings]:
    """By op, for those that the cache lacks. Each is timed beside the earlier ones' winners."""
    results = {}
    with updating_cache(work.device):
        for problem in work.problems() if again else untuned(work):
            log.info("Tuning %s", problem.op)
            results[problem.op] = timings = _time_candidates(work, problem)
            if right := {name: seconds for name, seconds in timings.items() if not isinstance(seconds, str)}:
                tuning.remember(work.device, {tuning.cache_key(problem): min(right, key=right.__getitem__)})
        if results and not untuned(work):
            with tuning.pinned(choices(work)):
                tokens = apart_from_the_caller(work.device, partial(_measure_graph_tokens, work))
            tuning.remember(work.device, {_graph_key(work): tokens})
    return results


def _time_candidates(work: Work, problem: Problem) -> Timings:
    trials = {name: choices(work) | {problem.op: name} for name in tuning.offered(problem, work.device)}
    found = {name: verdict(work, problem.op.partition(" ")[0], pins) for name, pins in trials.items()}

    def measure() -> dict[str, float]:
        phases, _ = _layer_pass(work, ceil_div(work.tokens * 4, work.longest * 3))

        def under(name: str) -> Iterator[object]:
            with tuning.pinned(trials[name]):
                yield from phases()

        return median_seconds({name: partial(under, name) for name in trials if found[name].passed})

    seconds = apart_from_the_caller(work.device, measure)
    return {name: seconds.get(name, f"failed: {found[name].detail}") for name in trials}


def _host_seconds(phases: Callable[[], Iterator[object]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    list(phases())
    return time.perf_counter() - start


def _measure_graph_tokens(work: Work) -> int:
    """A layer's time on the host, against its time on the device for each token of a batch that fills the GPU."""
    small, _ = _layer_pass(work, 1)
    large, tokens = _layer_pass(work, ceil_div(max(work.tokens, FILLING_TOKENS), work.longest))
    host = statistics.median(_host_seconds(small) for _ in range(ROUNDS))
    return round(HOST_MARGIN * host * tokens / median_seconds({"layer": large})["layer"])


def _graph_key(work: Work) -> str:
    return f"graph tokens {work.dtype} {[sublayer.name for sublayer in work.block.sublayers]} {list(work.shape)}"


def graph_tokens(work: Work) -> int:
    """The tokens in a training pass below which the device would wait for the host: as measured, or else estimated."""
    if work.device.type != "cuda":
        return 0
    found = tuning.remembered(work.device).get(_graph_key(work))
    return found if isinstance(found, int) else round(LAYER_HOST_SECONDS / work.token_seconds())


def choices_for_run(work: Work, layer_passes: int) -> dict[str, str]:
    """The candidates for `tuning.pinned`: as cached, after tuning if the run is long enough to repay it."""
    if backend_for(work.device) != "triton":
        return {}
    seconds = layer_passes * work.tokens * work.token_seconds()
    if measures_itself(work.device) and seconds >= REPAYING_SECONDS and untuned(work):
        try:
            tune(work)
        except torch.OutOfMemoryError:
            log.warning("Too little free memory to tune the kernels, so their defaults run")
        torch.cuda.empty_cache()
    return choices(work)
