"""Records as tokens and targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastbert.data.labelled.inputs import Inputs, Segments, Splitter
from fastbert.data.labelled.source import TaskSource
from fastbert.data.labelled.texts import Texts
from fastbert.data.ragged import cumulative


@dataclass
class Examples:
    """T tokens make E examples. An example is what a step counts: a text, a window, or a prompt with its choices."""

    records: Sequence[Any]
    source: TaskSource
    inputs: Inputs
    is_read: np.ndarray | None = None
    """[T]: the tokens whose rows the head reads. None is all of them."""
    targets: np.ndarray | None = None
    """[E, ...]"""
    token_labels: np.ndarray | None = None
    """[T], of which those that are read count."""
    choices: np.ndarray | None = None
    """[E]: how many sequences each example has. None is one."""
    windows: Sequence[Any] = ()
    """[E]: which part of which record each example is, where decoding needs to know."""

    @cached_property
    def sequence_counts(self) -> np.ndarray:
        return np.ones_like(self.inputs.lengths) if self.choices is None else self.choices

    @cached_property
    def cu_sequences(self) -> np.ndarray:
        return cumulative(self.sequence_counts)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.inputs.cu_seqlens[self.cu_sequences])

    @cached_property
    def read_counts(self) -> np.ndarray:
        if self.is_read is None:
            return self.lengths
        return np.diff(np.searchsorted(np.flatnonzero(self.is_read), cumulative(self.lengths)))


def text_examples(records: Sequence[Texts], source: TaskSource, splitter: Splitter, choices: bool = False) -> Examples:
    """A sequence for each text or pair, or with `choices` one for each choice, paired with its prompt."""

    def sequences() -> Iterator[Segments]:
        ids = splitter.leading_ids([text for record in records for text in record.texts])
        for record in records:
            segments = [next(ids) for _ in record.texts]
            for picked in [(0, n) for n in range(1, len(segments))] if choices else [range(len(segments))]:
                sequence: Segments = [segments[n] for n in picked]
                if sum(map(len, sequence)) > splitter.room(len(sequence)):
                    source.note(f"texts cut short at --seq_len {splitter.seq_len}", record.where)
                    sequence = splitter.cut(sequence, [record.texts[n] for n in picked])
                yield sequence

    inputs = splitter.inputs(sequences())
    counts = np.array([len(record.texts) - 1 for record in records], np.int64) if choices else None
    return Examples(records, source, inputs, inputs.is_first(), choices=counts)
