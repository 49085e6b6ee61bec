"""From texts to BERT's input: [CLS] A [SEP], or [CLS] A [SEP] B [SEP]."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from fastbert.data.ragged import offsets, ranges
from fastbert.data.tokenizer import plain_definition
from fastbert.model.batch import Batch

Segments = Sequence[Sequence[int]]


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


class Inputs:
    """Sequences laid end to end."""

    def __init__(self, sequences: Iterable[Segments], cls: int, sep: int) -> None:
        ids, lengths, firsts = array("i"), [], []
        for segments in sequences:
            ids.append(cls)
            for segment in segments:
                ids.extend(segment)
                ids.append(sep)
            lengths.append(sum(map(len, segments)) + len(segments) + 1)
            firsts.append(len(segments[0]) + 2)
        self.ids = np.asarray(ids)
        self.lengths, self.first_lengths = np.array(lengths, np.int64), np.array(firsts, np.int64)
        self.starts = offsets(self.lengths)

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Where in `ids` these sequences' tokens lie."""
        return ranges(self.starts[numbers], self.lengths[numbers])

    def first_rows(self, numbers: np.ndarray) -> np.ndarray:
        """The [CLS] rows in a batch of these sequences."""
        return offsets(self.lengths[numbers])[:-1]

    def pack(self, numbers: np.ndarray, rows: np.ndarray | None, terms: int, **targets: np.ndarray) -> Batch:
        """`terms` counts what the batch adds to the mean loss."""
        lengths, places = self.lengths[numbers], self.places(numbers)
        second = places >= (self.starts[numbers] + self.first_lengths[numbers]).repeat(lengths)
        return Batch.pack(self.ids[places], second, lengths, read_rows=rows, counts=(terms,), **targets)


class Splitter:
    """Splits text into tokens, and fits them into sequences of at most `seq_len`."""

    def __init__(self, tokenizer: Any, seq_len: int) -> None:
        self.tokenizer, self.seq_len = tokenizer, seq_len
        self.backend = Tokenizer.from_str(plain_definition(tokenizer))
        # A "[SEP]" in a user's text is text.
        self.backend.encode_special_tokens = True

    def ids(self, texts: Iterable[str]) -> Iterator[list[int]]:
        for chunk in chunks(texts, 1024):
            yield from (encoding.ids for encoding in self.backend.encode_batch_fast(chunk))

    def encodings(self, texts: Iterable[Any], words: bool = False) -> Iterator[Encoding]:
        """Slower than `ids`, but each token knows its characters and its word."""
        for chunk in chunks(texts, 256):
            yield from self.backend.encode_batch(chunk, is_pretokenized=words)

    def room(self, segments: int) -> int:
        return self.seq_len - segments - 1

    def cut(self, segments: Segments) -> Segments:
        """As transformers cuts a pair: the longer text loses its end first."""
        room = self.room(len(segments))
        if len(segments) == 1:
            return [segments[0][:room]]
        first, second = segments
        kept = min(len(first), len(second), room // 2)
        kept = kept if len(first) <= len(second) else room - kept
        return [first[:kept], second[: room - kept]]

    def inputs(self, sequences: Iterable[Segments]) -> Inputs:
        return Inputs(sequences, self.tokenizer.cls_token_id, self.tokenizer.sep_token_id)


def window_starts(length: int, room: int, stride: int) -> list[int]:
    """Windows of `room` tokens that cover `length`. Each overlaps the next by at least half."""
    return [*range(0, length - room, max(1, min(stride, room // 2))), max(length - room, 0)]
