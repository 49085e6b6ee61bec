"""Where a model fails on labelled data: each class's scores, what it takes for what, and the rows that it got wrong."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastbert.tasks.metrics import match_scores

# In a confusion, the side that has no label.
NOTHING = "(none)"
MOST_SAID = 10
log = logging.getLogger(__name__)


@dataclass
class Review:
    classes: Sequence[str] = ()
    wanted: Counter[str] = field(default_factory=Counter)
    given: Counter[str] = field(default_factory=Counter)
    right: Counter[str] = field(default_factory=Counter)
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the true class and then the predicted one."""
    mistakes: list[dict[str, Any]] = field(default_factory=list)
    results: dict[str, str] = field(default_factory=dict)
    """What the scores need beside them."""

    def count(self, wanted: Iterable[str], given: Iterable[str], right: Iterable[str]) -> None:
        self.wanted.update(wanted)
        self.given.update(given)
        self.right.update(right)

    def add_mistake(self, record: Any, **columns: Any) -> None:
        self.mistakes.append(record.identity | {"where": record.where} | columns)

    def class_rows(self) -> list[dict[str, Any]]:
        return [
            {"number": number, "class": name}
            | match_scores(self.right[name], self.wanted[name], self.given[name])
            | {"count": self.wanted[name], "predicted": self.given[name]}
            for number, name in enumerate(self.classes)
        ]

    def say(self) -> None:
        if positive := self.results.get("positive_class"):
            log.info("f1 is that of the class %r", positive)
        rows = sorted((row for row in self.class_rows() if row["count"]), key=lambda row: row["f1"])
        for row in rows[:MOST_SAID]:
            log.info("%(class)r: precision %(precision).3f, recall %(recall).3f, f1 %(f1).3f, count %(count)d", row)
        if rows[MOST_SAID:]:
            log.info("those are the worst %d of %d classes", MOST_SAID, len(rows))
        if missed := [row["class"] for row in rows if not row["recall"]]:
            log.warning("the model gets no example right of %d of the classes: %s", len(missed), str(missed)[:200])
