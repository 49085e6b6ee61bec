"""Splits a step's time by kernel and by part, from the profiler's trace."""

import contextlib
import gzip
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.batches import draw_examples, shape_of
from benchmarks.parts import Row
from benchmarks.step import WARM_UP_ROUNDS, checked_system
from benchmarks.timing import DTYPE, ON_GPU, now
from benchmarks.workloads import Workload
from fastbert.errors import require
from fastbert.train.optimizer import Optimizer

Event = dict[str, Any]
STEPS = 4 if ON_GPU else 1
LISTED_KERNELS = 25
# The first pattern that a kernel's name matches gives its part.
PARTS = {
    "optimizer": r"^update_kernel|square_sums|tensor_norms|multi_tensor_apply|_foreach_",
    "attention": r"attention|flash|fmha|sdpa|aten::bmm|aten::_?softmax",
    "head": r"cross_entropy|log_?softmax|nll_loss",
    "embeddings": r"embedding|sort",
    "norms": r"layer_?norm|gammabeta",
    "matmuls": r"gemm|gemv|nvjet|xmma|splitk|matmul|aten::(add)?mm|aten::linear",
    "gelu": r"gelu",
}


def _end(event: Event) -> float:
    return event["ts"] + event["dur"]


def device_work(events: Sequence[Event]) -> list[Event]:
    """A GPU's kernels and copies. With none, the outermost operators stand in for them."""
    if kernels := [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]:
        return sorted(kernels, key=lambda event: event["ts"])
    outermost: list[Event] = []
    operators = [event for event in events if event.get("cat") == "cpu_op" and event["name"].startswith("aten::")]
    for event in sorted(operators, key=lambda event: (event["ts"], -event["dur"])):
        if not outermost or event["ts"] >= _end(outermost[-1]):
            outermost.append(event)
    return outermost


def part_of(name: str, dims: Sequence[Any], vocabulary: int) -> str:
    """`dims` are the input shapes of the operator that launched the kernel."""
    part = next((part for part, pattern in PARTS.items() if re.search(pattern, name, re.IGNORECASE)), "other")
    sizes = [size for shape in dims for size in shape if isinstance(size, int)]
    if part == "matmuls" and any(vocabulary <= size <= vocabulary + -vocabulary % 64 for size in sizes):
        return "head"
    # On a CPU attention's products are `matmul`s over heads.
    return "attention" if part == "matmuls" and any(len(shape) == 4 for shape in dims) else part


def split(events: Sequence[Event], vocabulary: int) -> Counter[tuple[str, str]]:
    """Microseconds by part and kernel, with the gaps between kernels as the part `idle`."""
    work = device_work(events)
    operators = [event["args"] for event in events if event.get("cat") == "cpu_op"]
    dims = {arguments.get("External id"): arguments.get("Input Dims", []) for arguments in operators}
    marks = "user_annotation" if work[0]["cat"] == "cpu_op" else "gpu_user_annotation"
    optimizing = [event for event in events if event.get("cat") == marks and event["name"].startswith("Optimizer.step")]
    times: Counter[tuple[str, str]] = Counter()
    busy_until = work[0]["ts"]
    for event in work:
        inside = any(span["ts"] <= event["ts"] < _end(span) for span in optimizing)
        launcher = dims.get(event["args"].get("External id"), [])
        times["optimizer" if inside else part_of(event["name"], launcher, vocabulary), event["name"]] += event["dur"]
        times["idle", "gaps between kernels"] += max(event["ts"] - busy_until, 0)
        busy_until = max(busy_until, _end(event))
    return times


@contextlib.contextmanager
def marking_the_optimizer() -> Iterator[None]:
    """In the trace, as torch's own optimizers mark themselves."""
    step = Optimizer.step
    Optimizer.step = record_function("Optimizer.step#fastbert")(step)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.step = step  # type: ignore[method-assign]


def capture(workload: Workload, name: str, trace: Path) -> tuple[list[Event], float]:
    """The trace's events, and a step's seconds with the profiler off."""
    with checked_system(name, workload) as system, marking_the_optimizer():
        batches = system.prepare([draw_examples(workload, 0)]) * STEPS
        marks: list[float] = []
        system.run(batches, WARM_UP_ROUNDS + 1, lambda: marks.append(now()))
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if ON_GPU else [])]
        with profile(activities=activities, record_shapes=True) as profiler:
            system.run(batches, 1, lambda: torch.cuda.synchronize() if ON_GPU else None)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        text = Path(folder, "trace.json").read_bytes()
    trace.write_bytes(gzip.compress(text))
    return json.loads(text, strict=False)["traceEvents"], (marks[-1] - marks[-2]) / STEPS


def rows(workload: str, system: str, trace: str) -> Iterator[Row]:
    sizes = Workload.named(workload)
    shape, (events, unprofiled) = shape_of(sizes, DTYPE.itemsize), capture(sizes, system, Path(trace))
    require(not ON_GPU or any(event.get("cat") == "kernel" for event in events), "the profiler saw no GPU kernel")
    times, floors = split(events, shape.vocabulary), shape.step()
    for part in dict.fromkeys([*floors, "gelu", "other", "idle"]):
        micros = sum(time for (owner, _), time in times.items() if owner == part)
        yield {"part": part, "seconds": micros / STEPS / 1e6, "work": floors.get(part, ())}
    yield {"part": "step, profiler off", "seconds": unprofiled, "work": sum(floors.values(), ())}
    for (part, kernel), micros in times.most_common(LISTED_KERNELS):
        yield {"kind": "kernel", "part": part, "kernel": kernel[:80], "seconds": micros / STEPS / 1e6}
