"""What must hold before a time means anything: the tests pass, and the real command learns."""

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
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.parts import ROOT, Row, reason
from fastbert.errors import InputError, require

OFFLINE = {"HF_HUB_OFFLINE": "1"}
VOCABULARY_SIZE = 30_522


def tests(arguments: Sequence[str], seconds: float) -> Iterator[Row]:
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


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def pretraining(model: str, batch_size: int, steps: int, corpus: str | None) -> Iterator[Row]:
    """`fastbert pretrain` under DeepSpeed's launcher, on one rank, at length 128."""
    with tempfile.TemporaryDirectory() as name:
        run, data = Path(name, "run"), corpus or _built_in_corpus(Path(name))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
        slot = visible if visible.isdigit() else 0
        launcher = ["--master_addr", "127.0.0.1", "--master_port", _free_port(), "--include", f"localhost:{slot}"]
        flags: list[object] = [
            "--data",
            data,
            "--output",
            run,
            "--model",
            model,
            "--batch_size",
            batch_size,
            "--steps",
            steps,
        ]
        flags += ["--seq_len", 128, "--lr", 3e-4, "--log_every", max(steps // 10, 1), "--eval_count", batch_size]
        _run("deepspeed.launcher.runner", *launcher, "--module", "fastbert", "pretrain", *flags)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        vocabulary = json.loads((run / "model" / "config.json").read_text())["vocab_size"]
    lines = [line for line in lines if "tokens_per_s" in line]
    first, last = lines[0]["loss"], lines[-1]["loss"]
    row = {"model": model, "batch_size": batch_size, "steps": steps, "vocabulary": vocabulary}
    rate = statistics.median(line["tokens_per_s"] for line in lines)
    yield row | {"first_loss": first, "last_loss": last, "tokens_per_s": rate}
    require(math.isfinite(last) and last < first, f"the loss went from {first:.3f} to {last:.3f}")
