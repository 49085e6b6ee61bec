import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import plans
from benchmarks.parts import Part
from benchmarks.results import ResultSettings, has_gpu, record
from benchmarks.workloads import HEADLINE, SWEEP
from fastbert.errors import require

DEFAULT_PARTS = ("tests", "pretrain", "base-128", "base-ragged", "profile", "choices", "ops", "memory")
FURTHER_PARTS = (
    *(name for name in HEADLINE if name not in DEFAULT_PARTS),
    *("reduce-overhead", "max-autotune", "cudnn", "ops-large", "ops-awkward", "sweep", "data"),
)
# What stands in for each workload where there is no GPU.
CUT_DOWN = {
    "base-128": "tiny-128-b4",
    "base-512": "tiny-512-b2",
    "large-512": "mini-512-b2",
    "base-ragged": "tiny-ragged-b4",
    "finetune-32": "finetune-32-tiny",
    "dropin-ragged": "dropin-ragged-tiny-b4",
}
# In the default run no part may take more of the time than this, so that one that hangs leaves room for the rest.
PART_SHARE = 0.25


@dataclass(kw_only=True)
class Settings(ResultSettings):
    """Test and measure a GPU, the most valuable parts first. With no GPU, rehearse that at a tiny size."""

    parts: list[str] = field(
        default_factory=lambda: list(DEFAULT_PARTS), metadata={"help": f"Also {', '.join(FURTHER_PARTS)}."}
    )
    minutes: float | None = None
    """The limit for the whole run. By default 8 on a GPU, and none on a CPU."""
    data: str | None = None
    """A corpus for the `pretrain` part, in place of a small built-in one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        plans.require_known("parts", self.parts, DEFAULT_PARTS + FURTHER_PARTS)
        require(self.minutes is None or self.minutes > 0, "--minutes must be above 0")
        require(self.data is None or Path(self.data).is_dir(), f"--data {self.data} is not a folder")


def tests(gpu: bool, seconds: float) -> Part:
    """On a GPU the kernels run. With none they are compiled for an H100."""
    compiling, workers = "tests/kernels/test_compiling.py", str(max(1, min(12, (os.cpu_count() or 1) - 2)))
    running = ["tests/kernels", "tests/model", "tests/train", f"--ignore={compiling}", "-n", workers]
    arguments = running if gpu else [f"{compiling}::test_berts_shapes_on_an_h100"]
    labels = {"kind": "tests", "kernels": "run" if gpu else "compiled for an H100, not run"}
    # pytest needs a moment to write its report after it is interrupted.
    return Part("benchmarks.correctness:tests", labels, {"arguments": arguments, "seconds": min(seconds * 0.85, 1e6)})


def pretraining(gpu: bool, corpus: str | None) -> Part:
    model, batch_size, steps = ("base", 256, 100) if gpu else ("tiny", 8, 20)
    arguments = {"model": model, "batch_size": batch_size, "steps": steps, "corpus": corpus}
    return Part("benchmarks.correctness:pretraining", {"kind": "pretrain"}, arguments)


def plan(settings: Settings, gpu: bool, part_seconds: float) -> list[Part]:
    sized = {name: name if gpu else CUT_DOWN[name] for name in HEADLINE}
    full, ragged, small = sized["base-128"], sized["base-ragged"], sized["finetune-32"]
    repeats = (8, 5) if gpu else (2, 2)

    def steps(workloads: list[str], *systems: str, mode: str = "default") -> list[Part]:
        runnable = [name for name in systems or plans.SYSTEMS if gpu or name not in plans.GPU_ONLY]
        return plans.steps(workloads, runnable, [mode], *repeats)

    parts = {name: steps([workload]) for name, workload in sized.items()}
    parts |= {mode: steps([full, ragged], "compiled", "tuned", mode=mode) for mode in plans.COMPILE_MODES[1:]}
    parts["finetune-32"] += steps([small], "fastbert-cuda-graphs")
    parts["finetune-32"] += steps([small], "compiled", "tuned", mode="reduce-overhead") if gpu else []
    parts |= {
        "tests": [tests(gpu, part_seconds)],
        "pretrain": [pretraining(gpu, settings.data)],
        # Attention is on its own, as cuDNN's ragged form is the rival most likely to take its process down.
        "ops": [plans.ops(names, "base" if gpu else "small") for names in (plans.OPS[:1], plans.OPS[1:])],
        "profile": [plans.profile(full, "fastbert", settings.output)],
        "choices": steps([full], "fastbert-no-deepspeed", "fastbert-triton-matmul", "fastbert-cuda-graphs"),
        "memory": [plans.memory(plans.COUNTED)],
        "cudnn": steps([ragged], "tuned-cudnn"),
        "ops-large": [plans.ops([op], "large") for op in plans.OPS],
        "ops-awkward": [plans.ops([op], "awkward") for op in plans.OPS],
        "sweep": steps(list(SWEEP) if gpu else ["tiny-128-b2", "tiny-256-b2"], "fastbert", "eager"),
        "data": [plans.data(quick=not gpu)],
    }
    return [part for name in dict.fromkeys(settings.parts) for part in parts[name]]


def run(settings: Settings) -> None:
    gpu = has_gpu()
    seconds = 60 * (settings.minutes or (8 if gpu else math.inf))
    part_seconds = seconds * (PART_SHARE if tuple(settings.parts) == DEFAULT_PARTS else 1)
    record(plan(settings, gpu, part_seconds), settings, seconds, part_seconds)
