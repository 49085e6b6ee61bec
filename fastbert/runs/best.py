"""best/: the model that has scored highest on the dev data. It holds its own step and scores, for a resume to find."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastbert.files import remove, set_aside, write_folder, write_json

log = logging.getLogger(__name__)


class Selection(NamedTuple):
    metric: str | None = None
    """By default the first of the scores, which is the task's main one."""
    patience: int | None = None
    """Evaluations in a row with no better score, after which training ends."""


class Best(NamedTuple):
    step: int
    metric: str
    score: float

    def beats(self, other: "Best | None") -> bool:
        """Higher is better in every task's scores. A tie is not, so that patience runs out on a plateau."""
        return other is None or self.score > other.score


def _settle(folder: Path) -> None:
    """The next best is whole under its own name before the last one goes, so that a kill always leaves one."""
    if (following := folder.with_name(f".next-{folder.name}")).exists():
        remove(folder)
        following.rename(folder)


def write(folder: Path, best: Best, scores: dict[str, float], fill: Callable[[Path], None]) -> None:
    def fill_and_score(draft: Path) -> None:
        fill(draft)
        write_json(draft / "best.json", {"format_version": 1, "step": best.step, "metric": best.metric, **scores})

    write_folder(folder.with_name(f".next-{folder.name}"), fill_and_score)
    _settle(folder)


def read(folder: Path) -> Best | None:
    _settle(folder)
    try:
        stored = json.loads((folder / "best.json").read_bytes())
        return Best(int(stored["step"]), stored["metric"], float(stored[stored["metric"]]))
    except (OSError, ValueError, KeyError, TypeError):
        if folder.exists():
            set_aside(folder)
            log.warning("%s has no readable best.json: it is now damaged-best, and the search starts again", folder)
        return None
