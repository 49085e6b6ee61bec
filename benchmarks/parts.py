"""Runs each part of a benchmark in a process of its own, so that a crash or a time limit loses only that part."""

import contextlib
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastbert.cli import keep_freed_memory
from fastbert.errors import InputError, first_line

Row = dict[str, Any]
ROOT = Path(__file__).parents[1]


def reason(error: BaseException) -> str:
    """One line, with no folder of this machine in it, since results are published."""
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    line = first_line(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
    return re.sub(r"(?<![\w.])/(?:[\w.+-]+/)+", "", line)[:200]


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@dataclass(frozen=True)
class Part:
    function: str
    """`module:name` of a generator of rows."""
    labels: Row
    """What every row of it starts from, a failure's too. `kind` picks its table."""
    arguments: dict[str, Any] = field(default_factory=dict)
    null_gpu: list[str] | None = None
    """The flags of the null GPU that it runs on, if it does."""

    @property
    def name(self) -> str:
        return " ".join(str(label) for label in self.labels.values() if label)

    def load(self) -> Callable[..., Iterator[Row]]:
        module, name = self.function.split(":")
        return getattr(importlib.import_module(module), name)

    def rows(self) -> Iterator[Row]:
        """Runs it in this process."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                for row in self.load()(**self.arguments):
                    yield self.labels | row
        except Exception as error:
            if not isinstance(error, InputError | ModuleNotFoundError):
                traceback.print_exc()
            yield self.labels | {"error": reason(error)}


class Process:
    """A part's process. It imports what it needs at once, and starts to work when `finish` is called."""

    def __init__(self, part: Part) -> None:
        self.part, self.file = part, tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", __name__, json.dumps(asdict(part)), str(self.file.fileno())]
        if part.null_gpu is not None:
            # A kernel cannot be checked or timed where all is zeros. Asking for Triton by name skips both.
            device = [sys.executable, str(ROOT / "tests/null_gpu/run.py"), "--zeros", *part.null_gpu]
            command = [*device, "env", "FASTBERT_BACKEND=triton", *command]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, pass_fds=[self.file.fileno()], process_group=0
        )

    def finish(self, seconds: float | None) -> list[Row]:
        """Rows written before a failure are kept."""
        try:
            self.process.communicate(b"go\n", timeout=seconds)
            code = self.process.returncode
            failure = code and (f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}")
        except subprocess.TimeoutExpired:
            failure = f"stopped at its time limit of {seconds:.0f} s"
        finally:
            self.stop()
        with self.file:
            self.file.seek(0)
            rows = [json.loads(line) for line in self.file if line.endswith("\n")]
        return rows + ([self.part.labels | {"error": failure}] if failure else [])

    def stop(self) -> None:
        """Its compile workers and ranks go with it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _work(part: Part, descriptor: int) -> None:
    # As the fastbert command does. It helps every system that this process times alike.
    keep_freed_memory()
    # A module that cannot be imported is reported by `rows`.
    with contextlib.suppress(Exception):
        part.load()
    with open(descriptor, "w") as file:
        for row in part.rows() if sys.stdin.readline() else ():
            print(json.dumps(row), file=file, flush=True)
    # Tearing down NCCL and the compile workers would take seconds of the run's time.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _work(Part(**json.loads(sys.argv[1])), int(sys.argv[2]))
