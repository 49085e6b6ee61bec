"""Times one system on one workload, once it has shown that it computes transformers' loss."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from benchmarks.batches import draw_examples, new_config, new_model, padded
from benchmarks.parts import Row
from benchmarks.plans import environment_of
from benchmarks.systems import ours, stock, tuned
from benchmarks.systems.base import System
from benchmarks.timing import DEVICE, ON_GPU, now
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.errors import InputError, require
from fastbert.train.meter import Meter, encoder_flops
from fastbert.train.ranks import join_ranks

# Rounding to bf16 moves a loss by far more than fp32's order of summation does.
LOSS_TOLERANCE = 2e-2 if ON_GPU else 1e-4
# CUDA graphs are recorded on a shape's second visit.
WARM_UP_ROUNDS = 3 if ON_GPU else 1


def new_system(name: str, model: Any, workload: Workload, compile_mode: str) -> System:
    match name, workload.job:
        case "eager", "finetune":
            from benchmarks.systems.trainer import WithTrainer

            return WithTrainer(model, workload)
        case "eager", _:
            return stock.Eager(model, workload)
        case "compiled", _:
            return stock.Compiled(model, workload, compile_mode)
        case "tuned" | "tuned-cudnn", _:
            return tuned.Tuned(model, workload, compile_mode, "cudnn" if name == "tuned-cudnn" else None)
        case "fastbert" | "fastbert-triton-matmul", "dropin":
            return ours.DroppedIn(model, workload)
        case _, "dropin":
            raise InputError("a user's own loop has no engine to vary")
        case "fastbert-no-deepspeed", _:
            return ours.WithoutDeepSpeed(model, workload)
    return ours.OnEngine(model, workload, cuda_graphs=name == "fastbert-cuda-graphs")


def probe_examples(workload: Workload) -> MaskedExamples:
    """A few short rows: a mean over many would hide a wrong model, since any random one scores about the same."""
    longest = min(workload.longest, 128)
    return draw_examples(replace(workload, sequences=4, shortest=min(workload.shortest, longest), longest=longest), 0)


@torch.no_grad()
def fp32_loss(model: Any, examples: MaskedExamples) -> float:
    loss = model.to(DEVICE).eval()(**{name: x.to(DEVICE) for name, x in padded(examples).items()}).loss.item()
    model.cpu().train()
    return loss


@contextlib.contextmanager
def checked_system(name: str, workload: Workload, compile_mode: str = "default") -> Iterator[System]:
    # On a CPU this also tunes malloc, which every system must gain from.
    join_ranks()
    model, probe = new_model(workload), probe_examples(workload)
    expected = fp32_loss(model, probe)
    with environment_of(name):
        system = new_system(name, model, workload, compile_mode)
        loss = system.loss_without_dropout(*system.prepare([probe]))
        message = f"its loss with dropout off is {loss:.5f}, and transformers' in fp32 is {expected:.5f}"
        require(abs(loss - expected) <= LOSS_TOLERANCE, message)
        system.notes |= {"loss": loss, "expected_loss": expected}
        yield system


def time_rounds(system: System, batches: list[Any], rounds: int) -> list[float]:
    """Seconds for each pass through the batches. A GPU's peak memory is counted from here on."""
    marks: list[float] = []

    def after_round() -> None:
        # The compiler's trial runs are not the step's memory. The other modes' replays allocate nothing.
        if ON_GPU and not marks and system.notes["compile_mode"] == "default":
            torch.cuda.reset_peak_memory_stats()
        marks.append(now())

    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    loss = system.train(batches, WARM_UP_ROUNDS + rounds, after_round)
    require(math.isfinite(loss), f"its loss became {loss}")
    return [end - start for start, end in pairwise(marks[WARM_UP_ROUNDS - 1 :])]


def rows(workload: str, system: str, compile_mode: str, batches: int, rounds: int) -> Iterator[Row]:
    sizes = Workload.named(workload)
    examples = [draw_examples(sizes, number) for number in range(batches)]
    config, lengths = new_config(sizes), [batch.lengths for batch in examples]
    with checked_system(system, sizes, compile_mode) as trainee:
        times = time_rounds(trainee, trainee.prepare(examples), rounds)
    seconds, tokens = statistics.median(times), sum(int(batch.sum()) for batch in lengths)
    flops_per_s = sum(encoder_flops(config, batch) for batch in lengths) / seconds
    meter = Meter(config, join_ranks(), half_precision=ON_GPU)
    yield trainee.notes | {
        "tokens_per_s": tokens / seconds,
        "peak_bytes": meter.peak_bytes(),
        "flops_per_s": flops_per_s,
        "utilisation": flops_per_s / meter.peak if meter.peak else None,
        "step_seconds": seconds / batches,
        "spread": (max(times) - min(times)) / seconds,
        "padding": 1 - tokens / sum(len(batch) * int(batch.max()) for batch in lengths),
        "batches": batches,
        "rounds": rounds,
    }
