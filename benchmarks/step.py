"""Times one system on one workload, once it has shown that it computes what transformers does."""

import contextlib
import copy
import gc
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from benchmarks.batches import draw_examples, new_config, new_model, padded
from benchmarks.parts import Row
from benchmarks.systems import inference, ours, stock, tuned
from benchmarks.systems.base import RECIPE, System, on_device
from benchmarks.timing import DEVICE, ON_GPU, now
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.errors import require
from fastbert.train.meter import Meter, encoder_flops
from fastbert.train.ranks import join_ranks

# Relative errors. In bf16, transformers' own BERT-base is off by 0.003, 0.013 and, in its worst parameter, 0.033.
TOLERANCES = {"loss": 0.02, "vectors": 0.04, "gradient": 0.15}
if not ON_GPU:
    TOLERANCES = {"loss": 1e-4, "vectors": 1e-4, "gradient": 1e-3}
# CUDA graphs are recorded on a shape's second visit.
WARM_UP_ROUNDS = 3 if ON_GPU else 1


def new_system(name: str, model: Any, workload: Workload, compile_mode: str | None = None) -> System:
    if name.startswith("fastbert"):
        return ours.new_system(name, model, workload)
    match name, workload.job:
        case _, "embed":
            return inference.SentenceTransformers(model, workload, compile_mode, flatten=name == "padding-free")
        case _, "infer":
            return inference.Forward(model, workload, compile_mode)
        case "eager", "finetune":
            return stock.WithTrainer(model, workload)
        case "eager", _:
            return stock.Eager(model, workload)
        case "padding-free", _:
            return stock.PaddingFree(model, workload)
        case "compiled", _:
            return stock.Compiled(model, workload, compile_mode or "default")
    return tuned.Tuned(model, workload, compile_mode or "default", "cudnn" if name == "tuned-cudnn" else None)


def probe_model(model: Any) -> Any:
    """A copy with no dropout and sharp attention. As initialised, it is so even that a wrong one hardly shows."""
    model = copy.deepcopy(model)
    model.config.hidden_dropout_prob = model.config.attention_probs_dropout_prob = 0.0
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif name.endswith(("query", "key")):
            torch.nn.init.normal_(module.weight, std=1.3 * module.in_features**-0.5)
    return model


def expected(model: Any, workload: Workload, examples: MaskedExamples) -> tuple[Tensor, dict[str, Tensor]]:
    """What stock transformers gives in fp32: the loss and Adam's first moments after a step, or the vectors."""
    model, inputs = copy.deepcopy(model).to(DEVICE), on_device(padded(examples))
    output = model(**inputs)
    if not workload.trains:
        hidden, mask = output.last_hidden_state.detach(), inputs["attention_mask"][..., None]
        return ((hidden * mask).sum(1) / mask.sum(1) if workload.job == "embed" else hidden[:, 0]).cpu(), {}
    output.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE.max_grad_norm)
    return output.loss.detach().cpu(), {name: (1 - RECIPE.beta1) * p.grad.cpu() for name, p in model.named_parameters()}


def _error(found: Tensor, truth: Tensor) -> float:
    return ((found - truth).norm().nan_to_num(torch.inf) / truth.norm().clamp(min=1e-30)).item()


def check(name: str, model: Any, workload: Workload) -> float:
    """Runs one step on a few short rows. Returns the largest error of a gradient, or that of the vectors."""
    longest = min(workload.longest, 160)
    workload = replace(workload, sequences=4, shortest=min(workload.shortest, longest), longest=longest)
    model, examples = probe_model(model), draw_examples(workload, 0)
    truth, moments = expected(model, workload, examples)
    # Compiling for this one step would double the slowest part of a run.
    with new_system(name, model, workload) as system, torch.compiler.set_stance("force_eager"):
        result = system.run(system.prepare([examples]), 1)
        found = system.first_moments() if workload.trains else {}
    what, error = "loss" if workload.trains else "vectors", _error(result, truth)
    require(error <= TOLERANCES[what], f"with dropout off, it is {error:.1e} away from transformers in its {what}")
    if not workload.trains:
        return error
    # Softmax ignores the keys' bias, so its gradient is nothing but rounding.
    errors = {name: _error(found[name], moments[name]) for name in moments if not name.endswith("key.bias")}
    worst = max(errors, key=errors.__getitem__)
    message = f"with dropout off, it is {errors[worst]:.1e} away from transformers in the gradient of {worst}"
    require(errors[worst] <= TOLERANCES["gradient"], message)
    return errors[worst]


@contextlib.contextmanager
def checked_system(name: str, workload: Workload, compile_mode: str | None = None) -> Iterator[System]:
    # On a CPU this also tunes malloc, which every system must gain from.
    join_ranks()
    model = new_model(workload)
    with ours.choices_of(name):
        error = check(name, model, workload)
        gc.collect()
        with new_system(name, model, workload, compile_mode) as system:
            system.notes["relative_error"] = error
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
    require(system.run(batches, WARM_UP_ROUNDS + rounds, after_round).isfinite().all(), "its result is not finite")
    return [end - start for start, end in pairwise(marks[WARM_UP_ROUNDS - 1 :])]


def rows(workload: str, system: str, compile_mode: str | None, batches: int, rounds: int) -> Iterator[Row]:
    sizes = Workload.named(workload)
    examples = [draw_examples(sizes, number) for number in range(batches)]
    config, lengths = new_config(sizes), [batch.lengths for batch in examples]
    with checked_system(system, sizes, compile_mode) as timed:
        times = time_rounds(timed, timed.prepare(examples), rounds)
    seconds, tokens = statistics.median(times), sum(int(batch.sum()) for batch in lengths)
    # Backward is two thirds of the arithmetic.
    flops_per_s = sum(encoder_flops(config, batch) for batch in lengths) / (1 if sizes.trains else 3) / seconds
    meter = Meter(config, join_ranks(), half_precision=ON_GPU)
    yield timed.notes | {
        "tokens_per_s": tokens / seconds,
        "peak_bytes": meter.peak_bytes(),
        "flops_per_s": flops_per_s,
        "utilisation": flops_per_s / meter.peak if meter.peak else None,
        "step_seconds": seconds / batches,
        "spread": (max(times) - min(times)) / seconds,
        "padding": (1 - tokens / sum(len(batch) * int(batch.max()) for batch in lengths)) * sizes.trains,
        "batches": batches,
        "rounds": rounds,
    }
