"""Sends a run's metrics to Weights & Biases or MLflow, which their own environment variables configure.

Each tracker has a thread, so that one that fails or hangs never holds training up.
"""

import contextlib
import importlib
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from fastbert.errors import first_line
from fastbert.runs.record import as_stored
from fastbert.runs.settings import RunSettings

PROJECT = "fastbert"
# After SIGTERM the launcher allows 30.
CLOSING_SECONDS = 20
Send = Callable[[int, dict[str, float]], None]


class TrackedRun(NamedTuple):
    folder: Path
    id: str
    """The same on every start, so that a resumed run goes on in the tracker too."""
    settings: dict[str, Any]
    finished: threading.Event


@contextlib.contextmanager
def _wandb(wandb: Any, run: TrackedRun) -> Iterator[Send]:
    with contextlib.ExitStack() as stack:
        # A service that the program had started is the program's to end.
        if "WANDB_SERVICE" not in os.environ:
            stack.callback(wandb.teardown)
        tracked = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", run.folder.name),
            id=os.environ.get("WANDB_RUN_ID", run.id),
            dir=run.folder,
            config=run.settings,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            # The console's messages quote the user's data.
            settings=wandb.Settings(console="off", quiet=True, finish_timeout=CLOSING_SECONDS),
        )
        stack.callback(lambda: tracked.finish(exit_code=0 if run.finished.is_set() else 1))
        # Its own step may not go back, as a resumed run's does.
        tracked.define_metric("*", step_metric="step")
        yield lambda step, values: tracked.log({"step": step, **values})


def _mlflow_run(client: Any, run: TrackedRun) -> str:
    """The id of the one that the environment names, or that an earlier start made, or of a new one."""
    if key := os.environ.get("MLFLOW_RUN_ID"):
        return key
    if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        known = client.get_experiment_by_name(name := os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT))
        experiment = known.experiment_id if known else client.create_experiment(name)
    earlier = client.search_runs([experiment], f"tags.fastbert_run = '{run.id}'")
    found = earlier[0] if earlier else client.create_run(experiment, None, {"fastbert_run": run.id}, run.folder.name)
    return found.info.run_id


@contextlib.contextmanager
def _mlflow(mlflow: Any, run: TrackedRun) -> Iterator[Send]:
    client = mlflow.MlflowClient()
    client.update_run(key := _mlflow_run(client, run), status="RUNNING")
    # MLflow refuses another value for a parameter that it has.
    new = run.settings.keys() - client.get_run(key).data.params.keys()
    client.log_batch(key, params=[mlflow.entities.Param(name, str(run.settings[name])) for name in new])

    def send(step: int, values: dict[str, float]) -> None:
        now = round(time.time() * 1000)
        client.log_batch(key, [mlflow.entities.Metric(name, value, now, step) for name, value in values.items()])

    try:
        yield send
    finally:
        client.set_terminated(key, "FINISHED" if run.finished.is_set() else "KILLED")


CONNECTIONS = {"wandb": _wandb, "mlflow": _mlflow}


class Tracker:
    def __init__(self, name: str, run: TrackedRun, say: Callable[[str], None]) -> None:
        self.name, self.say = name, say
        self.lines: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._report, args=[run], name=name, daemon=True)
        with self._despite_a_failure():
            # Not in the thread, since two threads that import at once can see each other's half-made modules.
            self.library = importlib.import_module(name)
            self.thread.start()

    def _report(self, run: TrackedRun) -> None:
        with self._despite_a_failure(), CONNECTIONS[self.name](self.library, run) as send:
            while line := self.lines.get():
                send(*line)

    @contextlib.contextmanager
    def _despite_a_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.say(f"--report_to {self.name} failed, and training goes on without it: {first_line(error)}")

    def send(self, step: int, values: dict[str, float]) -> None:
        if self.thread.is_alive():
            self.lines.put((step, values))

    def close(self) -> None:
        if self.thread.is_alive():
            self.lines.put(None)
            self.thread.join(CLOSING_SECONDS)
        if self.thread.is_alive():
            self.say(f"--report_to {self.name} does not answer: the run's own logs hold what it missed")


def start_trackers(
    folder: Path, settings: RunSettings, finished: threading.Event, say: Callable[[str], None]
) -> list[Tracker]:
    if not settings.report_to:
        return []
    path, key = folder / ".tracking-id", secrets.token_hex(8)
    with contextlib.suppress(OSError, ValueError):
        if not path.exists():
            path.write_text(key)
        key = f"{int(path.read_text(), 16):016x}"
    run = TrackedRun(folder.resolve(), key, as_stored(asdict(settings)), finished)
    return [Tracker(name, run, say) for name in sorted(set(settings.report_to))]
