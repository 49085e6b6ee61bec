"""From texts to the encoder's input: tokens, cut to length, among the special tokens of the tokenizer's template."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from fastbert.data.ragged import ranges
from fastbert.data.tokenizer import plain_definition
from fastbert.errors import require
from fastbert.iterators import chunks

Segments = Sequence[Sequence[int]]

# The tokenizer needs over 100 bytes a character while it works, so it is given about this many at a time.
CHARACTERS_AT_ONCE = 250_000
# Cutting a text inside a word changes that word's tokens. WordPiece gives a word at most 100.
UNSURE_TOKENS = 128
# In characters. A longer run with no space is cut wherever need be.
LONGEST_WORD = 50_000


class Slot(NamedTuple):
    """A part of a template: the tokens of one of the texts, or else some special tokens."""

    segment: int | None
    specials: list[int]
    type_id: int


class Inputs:
    """Sequences laid end to end."""

    def __init__(self, sequences: Iterable[Segments], templates: dict[int, list[Slot]]) -> None:
        ids, type_ids, cu_seqlens = array("i"), bytearray(), array("q", [0])
        self.text_tokens = 0
        for segments in sequences:
            self.text_tokens += sum(map(len, segments))
            for segment, specials, type_id in templates[len(segments)]:
                tokens = specials if segment is None else segments[segment]
                ids.extend(tokens)
                type_ids.extend(bytes([type_id]) * len(tokens))
            cu_seqlens.append(len(ids))
        self.ids, self.type_ids, self.cu_seqlens = np.asarray(ids), np.asarray(type_ids), np.asarray(cu_seqlens)
        self.lengths = np.diff(self.cu_seqlens)

    def token_indices(self, sequences: np.ndarray) -> np.ndarray:
        return ranges(self.cu_seqlens[sequences], self.lengths[sequences])

    def is_first(self) -> np.ndarray:
        """For each token, whether it opens a sequence, as [CLS] does."""
        marks = np.zeros(len(self.ids), bool)
        marks[self.cu_seqlens[:-1]] = True
        return marks


class Splitter:
    """Splits texts into the tokenizer's own tokens, and fits them into sequences of at most `seq_len`."""

    def __init__(self, tokenizer: Any, seq_len: int) -> None:
        self.tokenizer, self.seq_len, self.unknown_id = tokenizer, seq_len, tokenizer.unk_token_id
        self.backend = Tokenizer.from_str(plain_definition(tokenizer))
        self.backend.encode_special_tokens = tokenizer.split_special_tokens
        self.keeps_end = tokenizer.truncation_side == "left"
        self.templates = {segments: self._template(segments) for segments in (1, 2)}

    def _template(self, segments: int) -> list[Slot]:
        """Read off the tokenizer's own output: RoBERTa, for one, has two separators in a pair and one segment type."""
        processor, name = self.tokenizer.backend_tokenizer.post_processor, self.tokenizer.name_or_path
        made = processor and processor.process(*self.backend.encode_batch(["a"] * segments))
        require(made and made.special_tokens_mask[0], f"the tokenizer of {name} puts no [CLS] or <s> before a text")
        typed = "token_type_ids" in self.tokenizer.model_input_names
        tokens = zip(made.special_tokens_mask, made.type_ids, made.ids, strict=True)
        numbers = iter(range(segments))
        return [
            Slot(None if special else next(numbers), [token[2] for token in run] * special, type_id * typed)
            for (special, type_id), run in groupby(tokens, lambda token: token[:2])
        ]

    def specials_before(self, segment: int, segments: int) -> int:
        earlier = takewhile(lambda slot: slot.segment != segment, self.templates[segments])
        return sum(len(slot.specials) for slot in earlier)

    def room(self, segments: int) -> int:
        """For the tokens of a sequence's texts."""
        return self.seq_len - sum(len(slot.specials) for slot in self.templates[segments])

    def ids(self, texts: Iterable[str]) -> Iterator[list[int]]:
        for chunk in chunks(texts, len, CHARACTERS_AT_ONCE, 1024):
            yield from (encoding.ids for encoding in self.backend.encode_batch_fast(chunk))

    def encodings(self, texts: Iterable[str]) -> Iterator[Encoding]:
        """Slower than `ids`, but with the characters at which each token starts and ends."""
        for chunk in chunks(texts, len, CHARACTERS_AT_ONCE, 256):
            yield from self.backend.encode_batch(chunk)

    def truncated(self, ids: Sequence[int], count: int) -> Sequence[int]:
        """The `count` that the tokenizer's `truncation_side` keeps."""
        return ids[max(len(ids) - count, 0) :] if self.keeps_end else ids[:count]

    def truncated_ids(self, texts: Sequence[str]) -> Iterator[Sequence[int]]:
        """At most `seq_len` tokens of each text, from no more of a long one than that takes."""
        enough, part = self.seq_len + UNSURE_TOKENS, _end if self.keeps_end else _start
        first_try = 6 * enough
        for text, ids in zip(texts, self.ids(part(text, first_try) for text in texts), strict=True):
            characters = first_try
            while len(ids) < enough and characters < len(text):
                characters *= 2
                [ids] = self.ids([part(text, characters)])
            yield self.truncated(ids, self.seq_len)

    def cut(self, segments: Segments, texts: Sequence[str]) -> Segments:
        """As transformers cuts a pair: the longer text loses tokens first, and keeps the odd one."""
        room = self.room(len(segments))
        if len(segments) == 1:
            return [self.truncated(segments[0], room)]
        first, second = segments
        lengths = [len(first), len(second)]
        if room % 2 and min(lengths) == self.seq_len:
            lengths = [sum(map(len, self.ids(_pieces(text)))) for text in texts]
        kept = min(*lengths, room // 2)
        kept = kept if lengths[0] <= lengths[1] else room - kept
        return [self.truncated(first, kept), self.truncated(second, room - kept)]

    def inputs(self, sequences: Iterable[Segments]) -> Inputs:
        return Inputs(sequences, self.templates)


def _start(text: str, characters: int) -> str:
    return text[:characters]


def _end(text: str, characters: int) -> str:
    """From a space, if one is near: BPE merges from a word's start, so a cut can change even its last token."""
    start = max(len(text) - characters, 0)
    earliest = max(start - LONGEST_WORD, 0)
    return text[max(text.rfind(" ", earliest, start), earliest) :]


def _pieces(text: str) -> Iterator[str]:
    """Parts that end with a word, where there are spaces, so that their tokens add up to the text's."""
    return (piece[0] for piece in re.finditer(f"(?s).{{1,{LONGEST_WORD}}}[^ ]{{0,{LONGEST_WORD}}}", text))


def window_starts(length: int, room: int, stride: int, overlap: bool = True) -> list[int]:
    """Windows of `room` tokens that cover `length`. With `overlap`, each shares at least half with the next."""
    return [*range(0, length - room, max(1, min(stride, room // 2 if overlap else room))), max(length - room, 0)]
