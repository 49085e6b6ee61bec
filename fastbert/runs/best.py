"""best/: the model that has scored best on the dev data. It holds its own step, scores and checksums."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fastbert.files import remove, write_folder, write_json
from fastbert.runs.checkpoint import checksums, damaged_file, read_sealed, seal, unreadable_file

FORMAT_VERSION = 2
NO_SCORES = {"format_version", "step", "metric", "from_decay_of", "crc32", "seal"}


class Selection(NamedTuple):
    metric: str | None = None
    """By default the first of the scores, which is the task's main one."""
    patience: int | None = None
    """Evaluations in a row with no better score, after which training ends."""


class Best(NamedTuple):
    step: int
    metric: str
    scores: dict[str, float]
    from_decay_of: int | None = None
    """If it is from a decay that was dropped to extend the run, the steps of that shorter run."""

    def beats(self, other: "Best | None") -> bool:
        """Higher is better in every score but the loss. A tie is not, so that patience runs out on a plateau."""
        sign = -1 if self.metric == "loss" else 1
        return other is None or sign * self.scores[self.metric] > sign * other.scores[self.metric]

    def summary(self) -> str:
        dropped = f" in the decay of the {self.from_decay_of}-step run that was extended" if self.from_decay_of else ""
        scores = ", ".join(f"{name} {value:.4f}" for name, value in self.scores.items())
        return f"the best by {self.metric}, of step {self.step}{dropped}, with {scores}"


def _settle(folder: Path) -> None:
    """The next best is whole under its own name before the last one goes, so that a kill always leaves one."""
    if (following := folder.with_name(f".next-{folder.name}")).exists():
        remove(folder)
        following.rename(folder)


def describe(folder: Path, best: Best) -> None:
    """Writes best.json, for the files that are in the folder."""
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": best.step, "metric": best.metric, **best.scores}
    stored |= {"from_decay_of": best.from_decay_of} if best.from_decay_of else {}
    stored["crc32"] = checksums(folder, set(folder.rglob("[!.]*")) - {folder / "best.json"})
    write_json(folder / "best.json", stored | {"seal": seal(stored)})


def write(folder: Path, best: Best, fill: Callable[[Path], None]) -> None:
    def fill_and_describe(draft: Path) -> None:
        fill(draft)
        describe(draft, best)

    write_folder(folder.with_name(f".next-{folder.name}"), fill_and_describe)
    _settle(folder)


def read(folder: Path) -> tuple[Best | None, str | None]:
    """What the folder holds, or else why it cannot be used. Both are None if there is no such folder."""
    _settle(folder)
    try:
        stored = read_sealed(folder / "best.json", FORMAT_VERSION)
        scores = {name: float(value) for name, value in stored.items() if name not in NO_SCORES}
        best = Best(int(stored["step"]), stored["metric"], scores, stored.get("from_decay_of"))
        if best.metric in scores:
            # Version 1 has no checksums.
            damage = damaged_file(folder, stored["crc32"]) if "seal" in stored else unreadable_file(folder)
            return None if damage else best, damage
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    return None, "best.json is damaged" if folder.exists() else None
