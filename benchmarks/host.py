"""The host's time for a step, beside stock transformers'.

The model has BERT-base's layers but is narrow, and the batch is small, so a card is never what a step waits for.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from benchmarks.batches import draw_examples, new_model
from benchmarks.parts import Row, reason
from benchmarks.systems import inference, ours, stock
from benchmarks.systems.base import System, on_device
from benchmarks.timing import count_launches, repeatable
from benchmarks.workloads import HOST_CASES, HOST_JOBS, Workload

Step = Callable[[], object]
WARM_UP_STEPS = 4
ENGINE_FLAGS: dict[str, dict[str, int]] = {
    "engine": {"cuda_graphs": False},
    "engine-graphs": {"cuda_graphs": True},
    "deepspeed": {"cuda_graphs": False, "zero": 2},
    "deepspeed-graphs": {"cuda_graphs": True, "zero": 2},
}


def _forward_and_backward(system: stock.Eager, batch: stock.Inputs) -> None:
    system.loss(on_device(batch)).backward()
    system.optimizer.zero_grad()


def new_system(case: str, workload: Workload) -> System:
    model = new_model(workload)
    if case in ENGINE_FLAGS:
        return (ours.OnEngine if workload.trains else ours.Embedding)(model, workload, **ENGINE_FLAGS[case])
    if case == "dropin":
        return (ours.DroppedIn if workload.trains else ours.DroppedInForward)(model, workload)
    return (stock.Eager if workload.trains else inference.Forward)(model, workload)


def new_step(case: str, workload: Workload, systems: ExitStack | None = None) -> Step:
    system = (systems or ExitStack()).enter_context(new_system(case, workload))
    (batch,) = system.prepare([draw_examples(workload, 0)])
    if isinstance(system, stock.Eager) and case != "stock":
        return repeatable(partial(_forward_and_backward, system, batch), WARM_UP_STEPS)
    return repeatable(partial(system.step, batch), WARM_UP_STEPS)


def cpu_seconds(step: Step) -> float:
    """Of all threads. The first step warms the caches, as the one before does in a real loop."""
    step()
    torch.cuda.synchronize()
    start = time.process_time()
    step()
    return time.process_time() - start


def job_rows(job: str, cases: Sequence[str], rounds: int, systems: ExitStack) -> Iterator[Row]:
    workload, steps = Workload.named(HOST_JOBS[job]), {}
    cases = [case for case in cases if workload.trains or "deepspeed" not in case]
    rivals = {case: "stock-backward" if case == "dropin" and workload.trains else "stock" for case in cases}
    for case in [*dict.fromkeys(rivals.values()), *cases]:
        try:
            steps[case] = new_step(case, workload, systems)
        except Exception as error:
            yield {"workload": job, "case": case, "error": reason(error)}
    gc.collect()
    # The cases take turns, so that whatever else the machine does slows them alike.
    times = dict(
        zip(steps, zip(*([*map(cpu_seconds, steps.values())] for _ in range(rounds)), strict=True), strict=True)
    )
    for case, step in steps.items():
        row = {"workload": job, "case": case, "seconds": statistics.median(times[case])} | count_launches(step)
        if rivals.get(case) in times:
            shares = [ours / theirs for ours, theirs in zip(times[case], times[rivals[case]], strict=True)]
            row |= {"rival": rivals[case], "share": statistics.median(shares), "goal": HOST_CASES[case]}
        yield row


def rows(jobs: Sequence[str], cases: Sequence[str], rounds: int) -> Iterator[Row]:
    for job in jobs:
        with ExitStack() as systems:
            yield from job_rows(job, cases, rounds, systems)
