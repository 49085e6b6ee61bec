"""Steps and seconds to a held-out loss, for the paper's recipe and the fast one."""

import json
import logging
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.parts import Row
from benchmarks.results import current_commit
from benchmarks.tables import Cells, table
from fastbert.data.corpus.stored import Corpus
from fastbert.errors import InputError, require
from fastbert.files import lock, user_path, write_json

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
SIZES: dict[str, dict[str, Any]] = {
    "cpu": {"model": "tiny", "batch_size": 32, "seq_len": 64, "paper_steps": [12_000], "fast_steps": [400, 1500]},
    "gpu": {"model": "base", "batch_size": 256, "seq_len": 128, "paper_steps": [24_000], "fast_steps": [3000, 6000]},
}
RATES = {"cpu": [5e-4, 1e-3, 2e-3], "gpu": [1e-4, 2e-4, 4e-4]}
# Runs compare only if these agree.
SETUP = ("corpus", "fingerprint", "model", "batch_size", "seq_len", "device")


@dataclass(kw_only=True)
class Quality:
    """Pre-train with both recipes, each run to the end of its decay. Runs that the result file has are not repeated."""

    data: str | None = None
    """A corpus from `fastbert prepare`. With none, the result file is only shown and drawn."""
    size: Literal["cpu", "gpu"] = "cpu"
    """Sets the model, batch, steps and rates: `tiny` for 12,000 steps, or `base` for 24,000."""
    model: str | None = None
    """A size of model, in place of that."""
    paper_steps: list[int] = field(default_factory=list, metadata={"help": "Lengths of the paper's runs."})
    fast_steps: list[int] = field(default_factory=list, metadata={"help": "Lengths of the fast recipe's runs."})
    rates: list[float] = field(
        default_factory=list, metadata={"help": "The paper's recipe gets the best of these at each length."}
    )
    seeds: int = 3
    """Seeds of each fast run."""
    output: str = "runs/quality/result.json"
    """The result file, which is added to."""
    runs: str = "runs/quality"
    """The folder in which each run makes its own."""
    chart: str = "runs/quality/chart.svg"
    """The chart to draw."""

    def __post_init__(self) -> None:
        for name, value in (SIZES[self.size] | {"rates": RATES[self.size]}).items():
            setattr(self, name, getattr(self, name, None) or value)
        counts = [self.seeds, *self.paper_steps, *self.fast_steps, *self.rates]
        require(min(counts) > 0, "--seeds, --paper_steps, --fast_steps and --rates must be above 0")
        require(self.chart.endswith(".svg"), f"--chart must be an .svg file, not {self.chart}")

    def run(self) -> None:
        path = user_path(self.output)
        if self.data:
            corpus = Corpus.open(self.data)
            path.parent.mkdir(parents=True, exist_ok=True)
            fast = [{"steps": steps, "seed": seed} for steps in self.fast_steps for seed in range(self.seeds)]
            paper = [{"steps": steps, "seed": 0, "lr": lr} for steps in self.paper_steps for lr in self.rates]
            with lock(path.with_name(f".{path.name}.lock"), f"--output {path} is in use by another job"):
                for recipe, runs in (("fast", fast), ("paper", paper)):
                    for run in runs:
                        self.add(corpus, recipe, run)
        rows = read(path)
        require(rows, f"--output {path} holds no runs: give --data")
        print(describe(rows))
        draw(rows, user_path(self.chart))

    def add(self, corpus: Corpus, recipe: str, run: Row) -> None:
        """Pre-training itself scores every run alike: the same held-out examples, with 15% masked."""
        import fastbert
        from benchmarks import timing
        from fastbert.device.machine import device_name, versions

        path, size = user_path(self.output), SIZES[self.size]
        run = {"model": self.model, "batch_size": size["batch_size"], "seq_len": size["seq_len"]} | run
        row = {"corpus": corpus.path.name, "fingerprint": corpus.fingerprint, "recipe": recipe, **run}
        row["device"] = f"{device_name(timing.DEVICE)} ({timing.method()})"
        rows = read(path)
        if any(row.items() <= earlier.items() for earlier in rows):
            return
        user_path(self.runs).mkdir(parents=True, exist_ok=True)
        # A new folder each time, since the time of a resumed run would be too short.
        folder = tempfile.mkdtemp(prefix=f"{recipe}-{self.model}-{run['steps']}-", dir=user_path(self.runs))
        log.info("%s, in %s", run, folder)
        named = None if recipe == "paper" else recipe
        start = timing.now()
        try:
            row |= fastbert.pretrain(
                data=[str(corpus.path)], output=folder, recipe=named, eval_every=0, save_every=0, **run
            )
        except InputError as error:
            # A rate that diverges must not end the search.
            if "not finite" not in str(error):
                raise
            log.warning("%s", error)
            return
        row |= {"seconds": round(timing.now() - start, 1), "commit": current_commit(), "versions": versions()}
        write_json(path, {"format_version": FORMAT_VERSION, "rows": [*rows, row]})


def read(path: Path) -> list[Row]:
    if not path.exists():
        return []
    try:
        result = json.loads(path.read_bytes())
        require(result["format_version"] == FORMAT_VERSION, f"{path} has another format version")
        describe(result["rows"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a result of `quality`: {error!r}") from error
    return result["rows"]


def grouped(rows: list[Row], *keys: str) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(map(row.get, keys))].append(row)
    return list(groups.values())


def means(rows: list[Row], recipe: str) -> list[Row]:
    """For each length and rate, the mean of its seeds."""
    found = [
        seeds[0]
        | {key: statistics.mean(row[key] for row in seeds) for key in ("mlm_loss", "nsp_accuracy", "seconds")}
        | {"losses": [row["mlm_loss"] for row in seeds]}
        for seeds in grouped([row for row in rows if row["recipe"] == recipe], "steps", "lr")
    ]
    return sorted(found, key=lambda row: (row["steps"], row.get("lr", 0)))


def curve(rows: list[Row], recipe: str) -> list[Row]:
    """The best rate at each length."""
    return [min(rates, key=lambda row: row["mlm_loss"]) for rates in grouped(means(rows, recipe), "steps")]


def verdict(rows: list[Row]) -> str:
    """Only finished runs count: nothing is read off between two of them."""
    if not (paper := curve(rows, "paper")):
        return "The paper's recipe has not been run."
    goal = min(paper, key=lambda row: row["mlm_loss"])
    said = f"the paper's loss of {goal['mlm_loss']:.2f} at {goal['steps']:,} steps"
    if not (fast := next((row for row in curve(rows, "fast") if row["mlm_loss"] <= goal["mlm_loss"]), None)):
        return f"No fast run reaches {said}."
    if fast["steps"] >= goal["steps"]:
        return f"The fast recipe has {fast['mlm_loss']:.2f} at {fast['steps']:,} steps, against {said}."
    gains = f"{goal['steps'] / fast['steps']:.1f}x fewer steps and {goal['seconds'] / fast['seconds']:.1f}x less time"
    rates = [row["lr"] for row in means(rows, "paper") if row["steps"] == goal["steps"]]
    doubt = "" if min(rates) < goal["lr"] < max(rates) else " A rate beyond those tried may serve the paper's better."
    return f"The fast recipe reaches {said} in {fast['steps']:,}: {gains}.{doubt}"


def title(row: Row) -> str:
    return f"{row['model']} on {row['corpus']}, {row['batch_size']} x {row['seq_len']}"


def _cells(row: Row) -> Cells:
    spread = f" ({', '.join(f'{loss:.2f}' for loss in row['losses'])})" if row["losses"][1:] else ""
    return {
        "Recipe": row["recipe"] + (f", rate {row['lr']:g}" if "lr" in row else ""),
        "Steps": f"{row['steps']:,}",
        "Seconds": f"{row['seconds']:,.0f}",
        "MLM loss (each seed)": f"{row['mlm_loss']:.2f}{spread}",
        "NSP accuracy": f"{row['nsp_accuracy']:.2f}",
    }


def describe(rows: list[Row]) -> str:
    blocks = []
    for setup in grouped(rows, *SETUP):
        lines = [_cells(row) for recipe in ("paper", "fast") for row in means(setup, recipe)]
        blocks += [f"**{title(setup[0])}**, {setup[0]['device']}. {verdict(setup)}", table(lines)]
    return "\n\n".join(blocks)


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    from benchmarks.report import save_chart

    setups = grouped(rows, *SETUP)
    figure = Figure(figsize=(0.6 + 3.2 * len(setups), 3.2), layout="constrained")
    for panel, setup in zip(figure.subplots(1, len(setups), squeeze=False)[0], setups, strict=True):
        for recipe, colour in (("paper", "dimgray"), ("fast", "tab:blue")):
            points = curve(setup, recipe)
            panel.plot([x["steps"] for x in points], [x["mlm_loss"] for x in points], "o-", color=colour, label=recipe)
        panel.set_title(title(setup[0]), parse_math=False)
        panel.set(xlabel="steps of a whole run", ylabel="held-out MLM loss")
        panel.set_xlim(left=0)
        panel.grid(alpha=0.3)
        panel.legend()
    save_chart(figure, path)
