"""What a run shows and records as it goes: a progress bar, JSON Lines, TensorBoard and a picture of the loss."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastbert.files import write_whole

Line = dict[str, Any]


def _read(path: Path, last_step: int) -> list[Line]:
    """The lines up to a step. A kill or a full disk may have torn one."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            lines.append(json.loads(text))
    return [line for line in lines if line["step"] <= last_step]


class RunLog:
    """Kept by the leader. Whatever was logged after the step that the run resumes from is dropped."""

    def __init__(self, folder: Path, step: int, steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder, self.steps, self.warned = folder, steps, False
        # The last evaluation comes after the last checkpoint, so a resumed run makes it again.
        for path, last in ((folder / "metrics.jsonl", step), (folder / "heldout.jsonl", min(step, steps - 1))):
            with write_whole(path) as stream:
                stream.writelines(f"{json.dumps(line)}\n".encode() for line in _read(path, last))
        self.board: Any = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        # In a batch job's log file, a line now and then.
        pace = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 60}
        self.bar = tqdm(desc="training", total=steps, initial=step, unit="step", smoothing=0.02, **pace)

    def advance(self, line: Line, record: bool) -> None:
        self.bar.set_postfix_str(f"loss {line['loss']:.3f}, {line['tokens_per_s']:,.0f} tokens/s", refresh=False)
        self.bar.update()
        if record:
            self._write("metrics", line)

    def heldout(self, step: int, metrics: dict[str, float]) -> None:
        self.say(f"step {step}, held out: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        self._write("heldout", {"step": step, **metrics})
        with self._despite_a_full_disk():
            self._draw()

    def say(self, message: str) -> None:
        self.bar.write(message, file=sys.stderr)

    def _write(self, name: str, line: Line) -> None:
        """JSON has no NaN, so what is not finite is null."""
        line = {key: value if math.isfinite(value) else None for key, value in line.items()}
        with self._despite_a_full_disk(), (self.folder / f"{name}.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
        with self._despite_a_full_disk():
            for key, value in line.items():
                if key != "step" and value is not None:
                    self.board.add_scalar(f"{name}/{key}", value, line["step"])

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
            lines = _read(self.folder / f"{name}.jsonl", self.steps)
            keys = [key for key in (lines[-1] if lines else ()) if key.endswith("loss")]
            for key in [key for key in keys if key != "loss"] or keys:
                points = [(line["step"], line[key]) for line in lines if line[key] is not None]
                axes.plot(*zip(*points, strict=True), style, label=f"{key.replace('_', ' ')}, {label}", markersize=4)
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
        figure.savefig(self.folder / "loss.png", dpi=110)

    def close(self) -> None:
        self.bar.close()
        with self._despite_a_full_disk():
            self.board.close()
