"""Which labelled rows a model may be scored on as held out: those of the tenth that it has never been trained on."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fastbert.data import heldout
from fastbert.data.heldout import Trained
from fastbert.data.released_heldout import tenth_by_label
from fastbert.errors import InputError, require
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.read.cells import label_key
from fastbert.tasks.qa import QA
from fastbert.tasks.regress import Regress
from fastbert.tasks.rerank import Rerank
from fastbert.tasks.task import Objective

# The key of a model's config that lists a `Trained` for each data set, oldest first.
TRAINED_ON = "fastbert_trained_on"
# The ways to split. Earlier releases knew only the last two.
BY_HASH, BY_LABEL, NO_SPLIT = "a tenth by hash", "a tenth", "none"
UNKNOWN = "unknown"
log = logging.getLogger(__name__)


def history(config: Any) -> list[Trained]:
    try:
        return list(map(Trained.load, getattr(config, TRAINED_ON, [])))
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        raise InputError(f"--model has a damaged {TRAINED_ON} in its config.json: remove it") from error


class Rows:
    """A source's records, before a model with this `history` is trained or scored on them.

    A model from an earlier release has none. For that, `released` is how it split this very file, or else UNKNOWN.
    """

    def __init__(
        self, kind: type[Objective], records: Sequence[Any], source: TaskSource, history: list[Trained],
        released: str | None = None,
    ) -> None:  # fmt: skip
        self.kind, self.records, self.source = kind, records, source
        self.history, self.released = history, None if history else released
        self.texts = [list(map(heldout.plain, kind.split_texts(record))) for record in records]
        self.labels = [set(map(label_key, kind.labels_of(record))) for record in records]
        self.column = heldout.query_column(self.texts, source.options.columns.get("text", []))
        self.keys = heldout.row_keys(self.texts, self.column)

    @cached_property
    def digest(self) -> str:
        return heldout.data_digest(self.keys, self.labels)

    def _seen(self, trained: Trained) -> set[int]:
        keys = self.keys if trained.column == self.column else heldout.row_keys(self.texts, trained.column)
        seen = trained.seen(keys, self.digest)
        return {row for row, key in enumerate(keys) if key in seen}

    def warn_if_seen(self, advice: str) -> None:
        if self.released in (BY_LABEL, NO_SPLIT) or any(map(self._seen, self.history)):
            log.warning("the model was trained on rows of %s, which flatters the scores%s", self.source.name, advice)

    def by_label(self) -> set[int]:
        """The very rows that an earlier release held out."""
        records, kind, labels = self.records, self.kind, self.labels
        if kind is QA:
            return tenth_by_label([[record.passage] for record in records], labels)
        if kind is Regress:
            values = np.array([float(record.label) for record in records])
            labels = [{str(x)} for x in np.searchsorted(np.quantile(values, [0.2, 0.4, 0.6, 0.8]), values)]
        queries = tenth_by_label([record.texts[:1] for record in records], labels) if kind is Rerank else set()
        return queries or tenth_by_label([record.content for record in records], labels)

    def _whole(self, rows: set[int]) -> set[int]:
        """Less those with a copy or a query among the others."""
        others = {key for row, key in enumerate(self.keys) if row not in rows}
        return {row for row in rows if self.keys[row] not in others}

    def heldout(self, advice: str | None = None) -> tuple[set[int], str]:
        """The rows, and how they were chosen. With `advice`, it is an error that the model has seen them all."""
        split, rows = BY_HASH, heldout.heldout_rows(self.keys, self.labels)
        # The old way's tenth is the only one that a model trained under it has not seen.
        if self.released or any(trained.split == BY_LABEL and self._seen(trained) for trained in self.history):
            old = self.by_label()
            if self.released != UNKNOWN or 2 * len(self._whole(old)) >= len(old):
                split, rows = BY_LABEL, old
        if self.released == UNKNOWN:
            doubt = "the model is from a release that kept no record of its data: any row of %s that it was trained on"
            log.warning(f"{doubt} may be held out now, and flatter the scores", self.source.name)
        unseen = set() if self.released == NO_SPLIT else set(rows)
        for trained in self.history:
            if (trained.data, trained.split, trained.column) != (self.digest, split, self.column):
                unseen -= self._seen(trained)
        unseen = self._whole(unseen)
        refusal = f"the model may have been trained on every row of {self.source.name}: {advice}"
        require(unseen or not rows or not advice, refusal)
        if len(unseen) < len(rows):
            log.warning("%d rows are not held out, as the model may have seen them", len(rows) - len(unseen))
        return unseen, split

    def record(self, config: Any, held: set[int], split: str) -> None:
        """Notes in the config that the model is trained on all the other rows."""
        keys = (key for row, key in enumerate(self.keys) if row not in held)
        now = Trained.on(keys, self.digest, split if held else NO_SPLIT, self.column)
        setattr(config, TRAINED_ON, [x.stored() for x in [*(x for x in self.history if x != now), now]])
