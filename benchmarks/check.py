"""One run that tests and measures a GPU. Before any time, the tests must pass and the real command must learn."""

import json
import math
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import commands
from benchmarks.parts import ROOT, Part, Row, reason
from benchmarks.results import ResultSettings, has_gpu, record
from benchmarks.workloads import HEADLINE, HOST_CASES, SWEEP, SYSTEMS, Workload
from fastbert.errors import InputError, require

DEFAULT_PARTS = (
    *("tests", "pretrain", "tune", "base-128", "finetune-32", "base-ragged", "profile", "host"),
    *("embed-ragged", "infer-1", "choices", "ops"),
)
FURTHER_PARTS = (
    *(name for name in HEADLINE if name not in DEFAULT_PARTS),
    *("reduce-overhead", "max-autotune", "cudnn", "ops-large", "ops-awkward", "sweep", "memory", "registers", "data"),
)
# What stands in for each workload where there is no GPU.
CUT_DOWN = {
    "base-128": "tiny-128-b4",
    "base-512": "tiny-512-b2",
    "large-512": "mini-512-b2",
    "base-ragged": "tiny-ragged-b4",
    "finetune-32": "finetune-32-tiny",
    "dropin-ragged": "dropin-ragged-tiny-b4",
    "embed-ragged": "embed-ragged-tiny-b8",
    "infer-1": "infer-1-tiny",
}
# In the default run no part may take more of the time than this, so that one that hangs leaves room for the rest.
PART_SHARE = 0.25
OFFLINE = {"HF_HUB_OFFLINE": "1"}
VOCABULARY_SIZE = 30_522


def run_tests(arguments: Sequence[str], seconds: float) -> Iterator[Row]:
    """pytest is interrupted after `seconds`, so that it still reports the tests that it has run."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report}", *arguments]
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | OFFLINE) as process:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)
                yield {"error": f"the tests were interrupted after {seconds:.0f} s"}
        require(report.exists(), f"pytest exited with status {process.returncode} and no report")
        cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    failures = [(case, fault) for case in cases for fault in case if fault.tag in ("failure", "error")]
    skipped = sum(case.find("skipped") is not None for case in cases)
    yield {"passed": len(cases) - len(dict(failures)) - skipped, "failed": len(dict(failures)), "skipped": skipped}
    for case, fault in failures:
        yield {"test": f"{case.get('classname')}.{case.get('name')}", "error": reason(InputError(fault.get("message")))}
    require(cases, "pytest ran no test")


def _run(*arguments: object) -> None:
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], env=os.environ | OFFLINE)
    require(done.returncode == 0, f"{arguments[0]} exited with status {done.returncode}")


def _built_in_corpus(folder: Path) -> Path:
    from benchmarks.data import python_topics

    (folder / "text.txt").write_text("\n\n".join(python_topics()), encoding="utf-8")
    _run("fastbert", "prepare", folder / "text.txt", "--output", folder / "corpus", "--vocab_size", VOCABULARY_SIZE)
    return folder / "corpus"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_pretraining(model: str, batch_size: int, steps: int, corpus: str | None) -> Iterator[Row]:
    """`fastbert pretrain` under DeepSpeed's launcher, on one rank, at length 128."""
    with tempfile.TemporaryDirectory() as name:
        run, data = Path(name, "run"), corpus or _built_in_corpus(Path(name))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
        slot = visible if visible.isdigit() else 0
        launcher = ["--master_addr", "127.0.0.1", "--master_port", free_port(), "--include", f"localhost:{slot}"]
        flags: list[object] = ["--data", data, "--output", run, "--model", model, "--batch_size", batch_size]
        flags += ["--steps", steps, "--seq_len", 128, "--lr", 3e-4, "--log_every", max(steps // 10, 1)]
        flags += ["--eval_count", batch_size]
        _run("deepspeed.launcher.runner", *launcher, "--module", "fastbert", "pretrain", *flags)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        vocabulary = json.loads((run / "model" / "config.json").read_text())["vocab_size"]
    lines = [line for line in lines if "tokens_per_s" in line]
    first, last = lines[0]["loss"], lines[-1]["loss"]
    row = {"model": model, "batch_size": batch_size, "steps": steps, "vocabulary": vocabulary}
    rate = statistics.median(line["tokens_per_s"] for line in lines)
    yield row | {"first_loss": first, "last_loss": last, "tokens_per_s": rate}
    require(math.isfinite(last) and last < first, f"the loss went from {first:.3f} to {last:.3f}")


def run_tuning() -> Iterator[Row]:
    """The parts that follow use its choices, as a long run would, and record them."""
    _run("fastbert", "tune", "--model", "base", "--seq_len", 128, "--batch_size", 256)
    yield from ()


def tests_part(gpu: bool, seconds: float) -> Part:
    """On a GPU the kernels run. With none they are compiled for an H100."""
    compiling, workers = "tests/kernels/test_compiling.py", str(max(1, min(12, (os.cpu_count() or 1) - 2)))
    folders = ["tests/kernels", "tests/model", "tests/device", "tests/train", "tests/runs"]
    # The launcher has a part of its own.
    running = [*folders, f"--ignore={compiling}", "--ignore=tests/train/test_launcher.py", "-n", workers]
    arguments = running if gpu else [f"{compiling}::test_berts_shapes_on_an_h100"]
    labels = {"kind": "tests", "kernels": "run" if gpu else "compiled for an H100, not run"}
    # pytest needs a moment to write its report after it is interrupted.
    return Part("benchmarks.check:run_tests", labels, {"arguments": arguments, "seconds": min(seconds * 0.85, 1e6)})


def pretraining_part(card: bool, corpus: str | None) -> Part:
    model, batch_size, steps = ("base", 256, 100) if card else ("tiny", 8, 20)
    arguments = {"model": model, "batch_size": batch_size, "steps": steps, "corpus": corpus}
    return Part("benchmarks.check:run_pretraining", {"kind": "pretrain"}, arguments)


@dataclass(kw_only=True)
class Check(ResultSettings):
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
        commands.require_known("parts", self.parts, DEFAULT_PARTS + FURTHER_PARTS)
        require(self.minutes is None or self.minutes > 0, "--minutes must be above 0")
        require(self.data is None or Path(self.data).is_dir(), f"--data {self.data} is not a folder")

    def plan(self, gpu: bool, part_seconds: float) -> list[Part]:
        # The null GPU rehearses a GPU's parts at a CPU's sizes.
        card = gpu and "nullgpu" not in sys.modules
        sized = {name: name if card else CUT_DOWN[name] for name in HEADLINE}
        full, ragged, small = sized["base-128"], sized["base-ragged"], sized["finetune-32"]
        repeats = (8, 5) if card else (2, 2)

        def steps(workloads: Sequence[str], *systems: str, mode: str = "default") -> list[Part]:
            return commands.step_parts(workloads, systems or SYSTEMS, [mode], *repeats)

        # Where the host is the bound, a compiled rival is fastest in CUDA graphs.
        graphed = [name for name in HEADLINE if gpu and Workload.named(name).job in ("finetune", "infer")]
        parts = {
            name: steps([workload], mode="reduce-overhead" if name in graphed else "default")
            for name, workload in sized.items()
        }
        parts |= {mode: steps([full, ragged], "compiled", "tuned", mode=mode) for mode in commands.COMPILE_MODES[1:]}
        choices = steps([full], "fastbert-zero-2", "fastbert-triton-matmul") + steps([small], "fastbert-no-graphs")
        # Attention is on its own, as cuDNN's ragged form is the rival most likely to take its process down.
        ops = commands.OPS[:1], commands.OPS[1:]
        parts |= {
            "tests": [tests_part(gpu, part_seconds)],
            "pretrain": [pretraining_part(card, self.data)],
            "tune": [Part("benchmarks.check:run_tuning", {"kind": "tune"})] if card else [],
            "profile": [commands.profile_part(full, "fastbert", self.output)],
            "host": [commands.host_part(["pretrain", "finetune", "infer"], list(HOST_CASES), 10 if card else 2, gpu)],
            "choices": choices if gpu else choices[:1],
            "ops": [commands.ops_part(names, "base" if card else "small") for names in ops],
            "cudnn": steps([ragged], "tuned-cudnn") if gpu else [],
            "ops-large": [commands.ops_part([op], "large") for op in commands.OPS],
            "ops-awkward": [commands.ops_part([op], "awkward") for op in commands.OPS],
            "sweep": steps(SWEEP if card else ["tiny-128-b2", "tiny-256-b2"], "fastbert", "eager"),
            "memory": [commands.memory_part(sized["base-512"], system) for system in ("fastbert", "eager")],
            "registers": [commands.registers_part(90)],
            "data": [commands.data_part(quick=not gpu)],
        }
        chosen = [part for name in dict.fromkeys(self.parts) for part in parts[name]]
        # Compiling a rival takes as long as several other parts, so only the first workload's are not left to the end.
        return sorted(
            chosen, key=lambda part: bool(part.labels.get("compile_mode")) and part.labels["workload"] != full
        )

    def run(self) -> None:
        gpu = has_gpu()
        seconds = 60 * (self.minutes or (8 if gpu else math.inf))
        part_seconds = seconds * (PART_SHARE if tuple(self.parts) == DEFAULT_PARTS else 1)
        record(self.plan(gpu, part_seconds), self, seconds, part_seconds)
