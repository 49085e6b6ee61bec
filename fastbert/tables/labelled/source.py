"""A user's data as a task reads it: by the flags, and by what the model remembers of its training."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastbert.errors import InputError
from fastbert.tables.labelled.options import Options
from fastbert.tables.read.cells import label_key
from fastbert.tables.read.sources import Source, warn_of_unknown
from fastbert.tables.settings import LabelSettings, TextSettings


class TaskSource(Source):
    """With LabelSettings it is read for its labels too. Reading a `training` source fills in `options`."""

    settings: Any

    def __init__(
        self,
        data: Any,
        settings: TextSettings,
        flag: str = "--data",
        splits: Sequence[str] = (),
        training: bool = False,
    ) -> None:
        super().__init__(data, settings, flag, splits)
        self.labelled, self.training = isinstance(settings, LabelSettings), training
        self.label: str | None = getattr(settings, "label", None)
        self.label_names: list[str] = getattr(settings, "label_names", [])
        """What the data's labels 0, 1, ... stand for: by the flag, or once it is read by its schema."""
        self.declared_labels: list[str] = []
        """Those that have a column or a position in a vector, whether or not a row has them."""
        self.unseen_labels: list[str] = []
        """Those that the model lacks, which are numbered after its own."""
        self.balanced = getattr(settings, "class_weights", None) == "balanced"
        self.options = Options()
        self.model_labels: Sequence[str] = ()
        self.tokens = self.unknown_tokens = 0

    def remember(self, **found: Any) -> None:
        if self.training:
            self.options = replace(self.options, **found)

    def heldout_part(self) -> "TaskSource":
        """The source of the rows that are set aside from this one. It has a tally of its own."""
        part = copy.copy(self)
        part.name, part.training, part.counts, part.first = f"{self.name}, held out", False, Counter(), {}
        part.tokens = part.unknown_tokens = 0
        return part

    @property
    def known_labels(self) -> set[str]:
        return set(map(label_key, [*self.model_labels, *self.label_names]))

    def report(self) -> None:
        super().report()
        warn_of_unknown(self.unknown_tokens, self.tokens, self.name)

    def text(self, value: Any, where: str, spaces: bool = False) -> str:
        """A cell's text or label. With `spaces`, it keeps those around it, which are tokens to BPE."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, list | dict | bytes):
            raise InputError(f"{self.name}, {where}: found a {type(value).__name__} in place of one text or label")
        # JSON can spell half of a surrogate pair, which is no character.
        text = str(value).encode(errors="ignore").decode()
        return text if spaces and not text.isspace() else text.strip()
