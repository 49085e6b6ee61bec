"""A user's file of examples, with a tally of all in it that could not be used as it stood."""

import hashlib
import logging
from collections import Counter
from pathlib import Path

from fastbert.data.labelled.settings import FileSettings, LabelSettings
from fastbert.errors import require

log = logging.getLogger(__name__)


class DataSource:
    """With LabelSettings it is read for its labels too.

    `columns` names the text and label columns: before reading those to prefer, and after it those that were read.
    """

    def __init__(self, name: str, settings: FileSettings) -> None:
        self.path, self.settings = Path(name).expanduser(), settings
        self.columns: dict[str, list[str]] = {}
        self.labelled = isinstance(settings, LabelSettings)
        self.label = settings.label if isinstance(settings, LabelSettings) else None
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}
        require(self.path.exists(), f"{name}: no such file")
        require(self.path.is_file(), f"{name} is not a regular file")
        require(self.path.suffix.lower() not in (".xlsx", ".xls", ".ods"), f"{name} is a workbook: save it as CSV")

    def fingerprint(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def note(self, what: str, place: str) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, place)

    def notes(self) -> list[str]:
        return [f"{what}: {count:,} (first at {self.first[what]})" for what, count in self.counts.items()]

    def report(self) -> None:
        for note in self.notes():
            log.warning("%s: %s", self.path, note)

    def require_examples(self, count: int) -> None:
        require(count, "; ".join([f"{self.path} holds no examples that can be used", *self.notes()[:3]]))
