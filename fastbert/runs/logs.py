"""What a run shows and records: a progress bar, JSON Lines, TensorBoard and a picture of the loss.

No failure to write any of it stops the run.
"""

import contextlib
import io
import json
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastbert.files import write_whole
from fastbert.progress import Bar
from fastbert.runs.settings import RunSettings
from fastbert.runs.trackers import start_trackers

Line = dict[str, Any]


def _read(path: Path) -> Iterator[tuple[Line, int]]:
    """Each line that is whole, and where in the file it ends."""
    end = 0
    for text in path.read_bytes().splitlines(keepends=True) if path.is_file() else ():
        end += len(text)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            numbers = isinstance(line["step"], int) and all(isinstance(x, int | float | None) for x in line.values())
            if numbers and text.endswith(b"\n"):
                yield line, end


class RunLog:
    """Kept by the leader. Whatever was logged after the checkpoint that the run resumes from is dropped."""

    def __init__(self, folder: Path, step: int, steps: int, settings: RunSettings) -> None:
        self.folder, self.warned = folder, False
        self.events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.bar = Bar(desc="training", total=steps, initial=step, unit="step", smoothing=0.02)
        # A step's evaluation comes after its checkpoint, so a resumed run makes it again.
        for path, last in ((folder / "metrics.jsonl", step), (folder / "heldout.jsonl", step - 1)):
            with self._despite_a_full_disk():
                path.touch()
                os.truncate(path, max((end for line, end in _read(path) if line["step"] <= last), default=0))
        self._add_event(file_version="brain.Event:2")
        # This makes TensorBoard hide what earlier starts logged from that step on.
        self._add_event(step=step + 1, session_log={"status": "START"})
        self.finished = threading.Event()
        self.trackers = start_trackers(folder, settings, self.finished, self.say)

    def advance(self, line: Line, record: bool) -> None:
        self.bar.set_postfix_str(f"loss {line['loss']:.3f}, {line['tokens_per_s']:,.0f} tokens/s", refresh=False)
        self.bar.update()
        if record:
            self._write("metrics", line)

    def heldout(self, step: int, metrics: dict[str, float]) -> None:
        self.say(f"step {step}, held out: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        self._write("heldout", {"step": step, **metrics})
        if step:
            with self._despite_a_full_disk():
                self._draw()

    def say(self, message: str) -> None:
        self.bar.say(message)

    def _write(self, name: str, line: Line) -> None:
        """JSON has no NaN, so what is not finite is null."""
        line = {key: value if math.isfinite(value) else None for key, value in line.items()}
        self._append(self.folder / f"{name}.jsonl", f"{json.dumps(line)}\n".encode())
        step = line.pop("step")
        values = {f"{name}/{key}": value for key, value in line.items() if value is not None}
        self._add_event(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})
        for tracker in self.trackers:
            tracker.send(step, values)

    def _add_event(self, **fields: Any) -> None:
        """SummaryWriter is not used, because a full disk kills its thread, with a traceback and for good."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._append(self.events, record.getvalue())

    def _append(self, path: Path, record: bytes) -> None:
        """All of it or none, so that what follows once there is room again can be read."""
        with self._despite_a_full_disk():
            path.parent.mkdir(exist_ok=True)
            with path.open("ab", buffering=0) as file:
                size = file.tell()
                if file.write(record) < len(record):
                    file.truncate(size)
                    raise OSError("no room is left")

    @contextlib.contextmanager
    def _despite_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self.warned:
                self.say(f"cannot write the logs in {self.folder} ({error}); training goes on")
            self.warned = True

    def _draw(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for name, label, style in (("metrics", "training", "-"), ("heldout", "held out", "o--")):
            lines = [line for line, _ in _read(self.folder / f"{name}.jsonl")]
            keys = [key for key in (lines[-1] if lines else ()) if key.endswith("loss")]
            for key in [key for key in keys if key != "loss"] or keys:
                points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
                axes.plot(*zip(*points, strict=True), style, label=f"{key.replace('_', ' ')}, {label}", markersize=4)
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
        with write_whole(self.folder / "loss.png") as stream:
            figure.savefig(stream, dpi=110)

    def close(self) -> None:
        self.bar.close()
        for tracker in self.trackers:
            tracker.close()
