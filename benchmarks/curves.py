"""Held-out loss against seconds. transformers and fastbert get the same first weights and the same batches."""

import copy
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.parts import Row
from benchmarks.quality import grouped
from benchmarks.results import current_commit
from benchmarks.tables import table
from benchmarks.workloads import Workload
from fastbert.cli import parse
from fastbert.data.corpus.stored import Corpus
from fastbert.errors import require
from fastbert.files import user_path, write_json
from fastbert.settings import PretrainSettings

COLOURS = {"eager": "dimgray", "fastbert": "tab:blue", "fast recipe": "tab:green"}
POINTS = 10


@dataclass(kw_only=True)
class Curves:
    """Pre-train with transformers, with fastbert and with the fast recipe, and draw held-out loss against seconds."""

    data: str
    """A corpus from `fastbert prepare`."""
    model: str = "small"
    """A size of model."""
    steps: int = 2000
    """Of each run."""
    batch_size: int = 128
    seq_len: int = 128
    lr: float = 5e-4
    """For the paper's recipe. The fast one has its own."""
    dropout: float = 0.1
    """For the paper's recipe. With 0, the first two curves differ only by rounding."""
    seeds: int = 2
    """Runs of each system."""
    eval_count: int = 512
    """Held-out examples at each point."""
    output: str = "runs/curves.json"
    """The result file. The chart is drawn beside it."""

    def __post_init__(self) -> None:
        require(self.seeds > 0, "--seeds must be above 0")
        require(self.output.endswith(".json"), f"--output must be a .json file, not {self.output}")
        self.workload = Workload.named(f"{self.model}-{self.seq_len}-b{self.batch_size}")

    def settings(self, system: str, seed: int) -> PretrainSettings:
        shared = ("data", "model", "steps", "batch_size", "seq_len", "eval_count", "output")
        flags = [f"--{name}={getattr(self, name)}" for name in shared]
        own = ["--recipe=fast"] if system == "fast recipe" else [f"--lr={self.lr}", f"--dropout={self.dropout}"]
        return parse(PretrainSettings, "curves", [*flags, *own, f"--seed={seed}", "--nsp=true"])

    def run(self) -> None:
        corpus, path = Corpus.open(self.data), user_path(self.output)
        from benchmarks import timing
        from fastbert.device.machine import device_name, versions

        path.parent.mkdir(parents=True, exist_ok=True)
        result: dict[str, Any] = {"device": device_name(timing.DEVICE), "method": timing.method()}
        result |= {"commit": current_commit(), "versions": versions(), "workload": self.workload.name, "rows": []}
        # No curve pays for imports or for compiling the kernels.
        for system in ("eager", "fastbert"):
            list(train(system, replace(self.settings(system, 0), steps=1), self.workload, corpus))
        for seed in range(self.seeds):
            for system in COLOURS:
                points = train(system, self.settings(system, seed), self.workload, corpus)
                result["rows"] += [{"system": system, "seed": seed} | point for point in points]
                write_json(path, result)
        print(describe(result["rows"]))
        draw(result, path.with_suffix(".svg"))


def train(name: str, settings: PretrainSettings, workload: Workload, corpus: Corpus) -> Iterator[Row]:
    """The seconds are those of counting and of the steps. Making batches and scoring are left out for all."""
    import torch

    from benchmarks.batches import padded
    from benchmarks.systems import ours, stock
    from benchmarks.systems.base import System, on_device
    from benchmarks.timing import DEVICE, now
    from fastbert.tasks import pretraining_setup as setup
    from fastbert.train.ranks import join_ranks

    join_ranks()
    begun = setup.start_training(settings.model, [corpus], settings, settings.dropout)
    model, training = begun.model, begun.training
    torch.manual_seed(settings.seed)
    heldout = setup.scoring_data([corpus], "heldout", settings.seq_len, True, settings.eval_count)
    scored = on_device(padded(heldout.stream.take(np.arange(heldout.count))))
    labels, judge, start = scored.pop("labels"), copy.deepcopy(model).to(DEVICE).eval(), now()
    if settings.init == "neighbours":
        setup.count_neighbours(model, [corpus], settings.seed, begun.generator)
    seconds = now() - start
    system: System = (
        stock.Eager(model, workload) if name == "eager" else ours.OnEngine(model, workload, beta2=settings.beta2)
    )
    with system:
        for steps in np.array_split(np.arange(1, settings.steps + 1), min(POINTS, settings.steps)):
            numbers = [training.step_numbers(step, settings.batch_size) for step in steps]
            batches, start = system.prepare(list(map(training.stream.take, numbers))), now()
            for step, batch in zip(steps.tolist(), batches, strict=True):
                system.lr = settings.learning_rate(step, settings.steps)
                system.step(batch)
            seconds += now() - start
            # transformers scores every system's weights, in fp32.
            judge.load_state_dict(system.trained_weights())
            with torch.no_grad():
                rows = judge.bert(**{key: x for key, x in scored.items() if key != "next_sentence_label"})[0]
                loss = torch.nn.functional.cross_entropy(judge.cls.predictions(rows[labels >= 0]), labels[labels >= 0])
            yield {"step": int(steps[-1]), "seconds": seconds, "mlm_loss": loss.item()}


def describe(rows: list[Row]) -> str:
    last = max(row["step"] for row in rows)
    return table(
        {
            "System": ends[0]["system"],
            "Seconds": f"{statistics.mean(row['seconds'] for row in ends):,.1f}",
            "Final MLM loss, each seed": ", ".join(f"{row['mlm_loss']:.3f}" for row in ends),
        }
        for ends in grouped([row for row in rows if row["step"] == last], "system")
    )


def draw(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    from benchmarks.report import save_chart

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for points in grouped(result["rows"], "system", "seed"):
        system, (seconds, losses) = points[0]["system"], ([x[key] for x in points] for key in ("seconds", "mlm_loss"))
        axes.plot(seconds, losses, ".-", color=COLOURS[system], label=None if points[0]["seed"] else system)
    axes.set(title=f"{result['workload']} on {result['device']}", xlabel="seconds", ylabel="held-out MLM loss")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    save_chart(figure, path)
