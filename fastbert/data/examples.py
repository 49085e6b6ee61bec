"""Records as tokens and targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastbert.data.inputs import Inputs, Segments, Splitter, window_starts
from fastbert.data.ragged import cumulative
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts

# In training all the windows of a text are in one pass.
MOST_TRAINED_TOKENS = 65_536


@dataclass
class Examples:
    """T tokens make E examples. An example is what a step counts: a text, a window, or a prompt with its choices."""

    records: Sequence[Any]
    source: TaskSource
    inputs: Inputs
    is_read: np.ndarray | None = None
    """[T]: the tokens whose rows the head reads. None is all of them."""
    targets: Any = None
    """[E, ...]"""
    token_labels: Any = None
    """[T], of which those that are read count."""
    choices: np.ndarray | None = None
    """[E]: how many sequences each example has. None is one."""
    windows: Any = ()
    """For each sequence, which record or which part of one it is, where decoding needs to know."""
    sentences: Any = ()
    """For tags, the records with one word for each token that is read."""
    class_weights: np.ndarray | None = None

    def batch_targets(self, numbers: np.ndarray) -> np.ndarray | None:
        """With `class_weights`, a row for each example that holds the weights of its labels."""
        if self.targets is None:
            return None
        targets, weights = self.targets[numbers], self.class_weights
        if weights is None:
            return targets
        return weights * (targets[:, None] == np.arange(len(weights)) if targets.ndim == 1 else targets)

    @cached_property
    def record_targets(self) -> Any:
        """Where each window of a text is an example with the text's target, that of its first."""
        split = self.targets is not None and len(self.targets) > len(self.records)
        return self.targets[np.unique(self.windows, return_index=True)[1]] if split else self.targets  # type: ignore[index]

    @cached_property
    def sequence_counts(self) -> np.ndarray:
        return np.ones_like(self.inputs.lengths) if self.choices is None else self.choices

    @property
    def most_windows(self) -> int:
        """In one example."""
        return int(self.sequence_counts.max()) if len(self.windows) else 1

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


def _read(record: Texts) -> range:
    """Which of its texts. To transformers' pipeline, a pair whose second text is empty is one text."""
    return range(len(record.texts) if record.texts[-1] else 1)


def text_examples(records: Sequence[Texts], source: TaskSource, splitter: Splitter, choices: bool = False) -> Examples:
    """A sequence for each text or pair, or with `choices` one for each choice, paired with its prompt."""

    def sequences() -> Iterator[Segments]:
        ids = splitter.truncated_ids([text for record in records for text in record.texts])
        for record in records:
            segments = [next(ids) for _ in record.texts]
            for picked in [(0, n) for n in range(1, len(segments))] if choices else [_read(record)]:
                sequence: Segments = [segments[n] for n in picked]
                if sum(map(len, sequence)) > splitter.room(len(sequence)):
                    source.note(f"texts cut short at --seq_len {splitter.seq_len}", record.where)
                    sequence = splitter.cut(sequence, [record.texts[n] for n in picked])
                yield sequence

    inputs = splitter.inputs(sequences())
    counts = np.array([len(record.texts) - 1 for record in records], np.int64) if choices else None
    return Examples(records, source, inputs, inputs.is_first(), choices=counts)


def window_examples(records: Sequence[Texts], source: TaskSource, splitter: Splitter) -> Examples:
    """A sequence for each window of a text. Of a pair, the shorter text stands beside each window of the longer.

    In training an example is a text with all its windows. Elsewhere it is a window, so that any length fits.
    """
    counts: list[int] = []
    most = max(1, MOST_TRAINED_TOKENS // splitter.seq_len) if source.training else None

    def sequences() -> Iterator[Segments]:
        ids = splitter.ids(text for record in records for text in record.texts)
        for record in records:
            segments: list[Sequence[int]] = [next(ids) for _ in record.texts]
            segments = segments[: len(_read(record))]
            room, longer = splitter.room(len(segments)), int(len(segments[-1]) > len(segments[0]))
            if len(segments) == 2:
                if len(segments[1 - longer]) > room // 2:
                    source.note("pairs whose shorter text is cut at half of --seq_len", record.where)
                segments[1 - longer] = splitter.truncated(segments[1 - longer], room // 2)
                room -= len(segments[1 - longer])
            starts = window_starts(len(segments[longer]), room, source.options.stride, overlap=False)
            if most and starts[most:]:
                source.note(f"texts of which training reads only the first {most} windows", record.where)
            counts.append(len(starts[:most]))
            for start in starts[:most]:
                yield [own[start : start + room] if n == longer else own for n, own in enumerate(segments)]

    inputs = splitter.inputs(sequences())
    choices, owners = np.array(counts) if source.training else None, np.arange(len(records)).repeat(counts)
    return Examples(records, source, inputs, inputs.is_first(), choices=choices, windows=owners)
