"""The parts that commands are made of. Light to import."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from benchmarks.parts import Part
from fastbert.errors import require

SYSTEMS = ("fastbert", "eager", "compiled", "tuned")
VARIANTS = ("fastbert-cuda-graphs", "fastbert-triton-matmul", "fastbert-no-deepspeed", "tuned-cudnn")
GPU_ONLY = ("fastbert-cuda-graphs", "fastbert-triton-matmul", "tuned-cudnn")
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune")
OPS = ("attention", "layer_norm", "softmax", "feed_forward", "embedding", "adamw", "lamb")
SHAPES = ("base", "large", "awkward", "small")
COUNTED = ("base-128", "base-512", "large-512", "base-ragged")


def require_known(flag: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        require(name in known, f"--{flag} {name} is unknown: choose from {', '.join(known)}")


def environment_of(system: str) -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, {"FASTBERT_MATMUL": "triton"} if system == "fastbert-triton-matmul" else {})


def steps(
    workloads: Sequence[str],
    systems: Sequence[str] = SYSTEMS,
    modes: Sequence[str] = ("default",),
    batches: int = 8,
    rounds: int = 5,
) -> list[Part]:
    parts = []
    for workload in workloads:
        for system in systems:
            for mode in modes if system.startswith(("compiled", "tuned")) else [None]:
                labels = {"workload": workload, "system": system, "compile_mode": mode}
                arguments = labels | {"batches": batches, "rounds": rounds}
                parts.append(Part("benchmarks.step:rows", {"kind": "step"} | labels, arguments))
    return parts


def ops(names: Sequence[str], shapes: str, compile_mode: str | None = "default") -> Part:
    labels = {"kind": "op", "op": "+".join(names), "shape": shapes}
    return Part("benchmarks.ops.measure:rows", labels, {"ops": names, "shapes": shapes, "compile_mode": compile_mode})


def profile(workload: str, system: str, output: str) -> Part:
    labels, trace = {"workload": workload, "system": system}, Path(output).with_suffix(f".{workload}.trace.json.gz")
    return Part("benchmarks.profiling:rows", {"kind": "profile"} | labels, labels | {"trace": str(trace)})


def memory(workloads: Sequence[str]) -> Part:
    return Part("benchmarks.memory:rows", {"kind": "memory"}, {"workloads": workloads})


def data(quick: bool, english: Sequence[str] = (), chinese: Sequence[str] = ()) -> Part:
    return Part("benchmarks.data:measure", {"kind": "data"}, {"quick": quick, "english": english, "chinese": chinese})
