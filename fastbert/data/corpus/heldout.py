"""Chooses the held-out documents.

A document is held out if the hash of its text falls in a fixed share of all hashes. Nothing else enters, not even the
tokenizer, so a document stays on its side as a corpus grows, and has the same side in every corpus that holds it.
"""

import logging
import re
import string
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastbert.data.sampling.hashing import draw

log = logging.getLogger(__name__)

HELDOUT_SHARE = 0.05
# A document with more of the corpus's tokens than this is too much for training to lose.
GIANT_SHARE = 0.25
FEWEST_DOCUMENTS_A_SPLIT = 2
PRIME = 9_223_372_036_854_775_783  # The largest below 2^63.
IGNORED_BYTES = bytes(range(33)) + string.punctuation.encode()
IGNORED_CHARACTERS = re.compile("[\xad\u0300-\u036f\u200b-\u200f\u2028\u2029\ufeff\ufffd]")


class TextHash(NamedTuple):
    """The text's bytes as one number, modulo a prime, so that the hashes of two halves give that of the whole."""

    value: int = 0
    size: int = 0

    @classmethod
    def of(cls, text: str) -> "TextHash":
        """Case, accents, spacing and punctuation are left out, as tokenizers and exports lose them."""
        if not text.isascii():
            text = IGNORED_CHARACTERS.sub("", unicodedata.normalize("NFKD", text))
        data = text.casefold().encode().translate(None, IGNORED_BYTES)
        return cls(int.from_bytes(data) % PRIME, len(data))

    def then(self, other: "TextHash") -> "TextHash":
        return TextHash((self.value * pow(256, other.size, PRIME) + other.value) % PRIME, self.size + other.size)


def _by_rule(hashes: np.ndarray) -> np.ndarray:
    return draw(hashes, 0) < int(HELDOUT_SHARE * 2**63)


def exceptions(blocks: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]], tokens: int) -> np.ndarray:
    """The documents that must change sides: giants, and as many as leave each split enough.

    `blocks` gives the lengths and the hashes of all documents, a block at a time.
    """
    counts = np.zeros(3, np.int64)
    for lengths, hashes in blocks():
        held = _by_rule(hashes)
        giants = held & (lengths > GIANT_SHARE * tokens)
        counts += [(held & (lengths > 1)).sum(), (~held).sum(), giants.sum()]
    if min(counts[:2]) >= FEWEST_DOCUMENTS_A_SPLIT and not counts[2]:
        return np.empty(0, np.int64)
    lengths, hashes = map(np.concatenate, zip(*blocks(), strict=True))
    return np.flatnonzero(_balanced(lengths, hashes, tokens) != _by_rule(hashes))


def is_heldout(numbers: np.ndarray, hashes: np.ndarray, exceptions: np.ndarray) -> np.ndarray:
    return _by_rule(hashes) ^ np.isin(numbers, exceptions)


def _balanced(lengths: np.ndarray, hashes: np.ndarray, tokens: int) -> np.ndarray:
    """Copies of a document move together."""
    fewest = FEWEST_DOCUMENTS_A_SPLIT
    giant = lengths > GIANT_SHARE * tokens
    held = _by_rule(hashes) & ~giant
    # Last come documents too short for a pair, and before them the giants, shortest first.
    order = np.lexsort([draw(hashes, 0), lengths * giant, lengths < 2])
    candidates = order[np.sort(np.unique(hashes[order], return_index=True)[1])]
    for number in candidates[held[candidates]][::-1]:
        if (~held).sum() < fewest:
            held &= hashes != hashes[number]
    for number in candidates:
        if (held & (lengths > 1)).sum() >= fewest or (held.sum() >= fewest and lengths[number] < 2):
            break
        if (~(more := held | (hashes == hashes[number]))).sum() >= fewest:
            held = more
    if held.sum() < fewest:
        log.warning(
            "Warning: nearly all documents are copies of one, so held-out scores are of text that is trained on"
        )
        held[order[~held[order]][: fewest - held.sum()]] = True
    return held
