"""Multiple choice: an example is a prompt paired with each of its choices, and one softmax runs over the pairs."""

from collections.abc import Iterable, Iterator, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np
from torch import Tensor
from transformers import BertForMultipleChoice

from fastbert.data.labelled.labels import label_key
from fastbert.data.labelled.texts import Texts, read_texts
from fastbert.data.ragged import offsets, ranges
from fastbert.data.read.source import DataSource
from fastbert.errors import require
from fastbert.model.batch import Batch
from fastbert.tasks.finetuning.examples import named_labels, spread
from fastbert.tasks.finetuning.sentences import Classify


def _offered(source: DataSource) -> Iterator[Texts]:
    """Empty cells at the end of a row are no choices."""
    for row in read_texts(source, choices=True):
        last = max((number for number, text in enumerate(row.texts) if text), default=0)
        if last < 2:
            require(source.labelled, f"{source.path}, {row.place}: a prompt needs two or more choices")
            source.note("rows with fewer than two choices, left out", row.place)
        else:
            yield row._replace(texts=row.texts[: last + 1])


def _numbered(source: DataSource, rows: Sequence[Texts]) -> Iterator[Texts]:
    """With each label as a number from 0. A file may number the right choice, give its letter or repeat its text."""
    keys = [label_key(row.label) for row in rows]
    last = any(key == str(len(row.texts) - 1) for key, row in zip(keys, rows, strict=True))
    first = 1 if last and "0" not in keys else 0
    most = max((len(row.texts) - 1 for row in rows), default=0)
    marks = [[str(first + number) for number in range(most)], list(ascii_lowercase[:most])]
    spellings = [[*marks, [label_key(text) for text in row.texts[1:]]] for row in rows]
    # One way for the whole file, since a choice's text can itself be a number or a letter.
    way = max(range(3), key=lambda way: sum(key in ways[way] for key, ways in zip(keys, spellings, strict=True)))
    if way == 0 and rows and not last and "0" not in keys:
        source.note("labels taken to count from 0, though none is 0", rows[0].place)
    for row, key, ways in zip(rows, keys, spellings, strict=True):
        if key in ways[way][: len(row.texts) - 1]:
            yield row._replace(label=str(ways[way].index(key)))
        else:
            source.note("rows whose label is none of their choices, left out", row.place)


class Choice(Classify):
    model_class = BertForMultipleChoice

    @staticmethod
    def read(source: DataSource) -> Iterable[Texts]:
        return _numbered(source, list(_offered(source))) if source.labelled else _offered(source)

    @classmethod
    def head_settings(cls, records: Sequence[Texts], source: DataSource) -> dict[str, Any]:
        return named_labels(["score"])

    def prepare(self) -> None:
        pairs = ((place, [prompt, choice]) for place, (prompt, *choices) in self.segments() for choice in choices)
        self.inputs = self.splitter.inputs(self.fitted(place, pair) for place, pair in pairs)
        self.choices = np.array([len(record.texts) - 1 for record in self.records], np.int64)
        self.firsts, self.most_choices = offsets(self.choices), int(self.choices.max())
        self.gold = np.array([int(record.label or 0) for record in self.records], np.int64)

    @property
    def most_tokens(self) -> int:
        return self.splitter.seq_len * self.most_choices

    def output_counts(self) -> np.ndarray:
        return np.ones_like(self.choices)

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.inputs.starts[self.firsts[numbers + 1]] - self.inputs.starts[self.firsts[numbers]]

    def batch(self, numbers: np.ndarray) -> Batch:
        pairs = ranges(self.firsts[numbers], self.choices[numbers])
        targets = {"targets": self.gold[numbers], "cu_choices": offsets(self.choices[numbers])}
        return self.inputs.pack(pairs, self.inputs.first_rows(pairs), len(numbers), **targets)

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        return spread(super().outputs(model, batch)[:, 0], batch.cu_choices, self.most_choices)

    def answers(self, logits: Tensor) -> Iterator[dict[str, Any]]:
        for (_, (_, *choices), _), scores in zip(self.records, logits.softmax(1).tolist(), strict=True):
            best = int(np.argmax(scores))
            yield {"label": best, "choice": choices[best], "score": scores[best], "scores": scores[: len(choices)]}

    def scores(self, logits: Tensor) -> dict[str, float]:
        return {"accuracy": float(np.mean(logits.argmax(1).numpy() == self.gold))}
