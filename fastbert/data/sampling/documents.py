"""The documents of a split, less those that would leak between the splits of several corpora."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from fastbert.data.corpus.stored import Corpus
from fastbert.data.ragged import cumulative
from fastbert.data.sampling.hashing import draw
from fastbert.data.settings import Split

BLOCK_DOCUMENTS = 1 << 18
OPENING_TOKENS = 8


class Documents:
    """A split's documents, numbered group by group. The documents of a group have one length.

    `without` leaves some out, by the numbers that they would otherwise have, in ascending order.
    """

    def __init__(self, corpus: Corpus, split: Split, without: Sequence[int] = ()) -> None:
        self.corpus = corpus
        is_heldout, lengths, sizes = corpus.groups.T
        wanted = np.isin(is_heldout, {"train": [0], "heldout": [1], "all": [0, 1]}[split])
        self.first = int(sizes[~wanted].sum()) if split == "heldout" else 0
        groups = np.searchsorted(sizes[wanted].cumsum(), without, side="right")
        self.group_lengths = lengths[wanted]
        self.group_sizes = sizes[wanted] - np.bincount(groups, minlength=len(self.group_lengths))
        self.cu_group_sizes = cumulative(self.group_sizes)
        self.count = int(self.cu_group_sizes[-1])
        self.kept_before_gaps = np.array(without, np.int64) - np.arange(len(without))

    def extents(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens at which they start and end."""
        gaps = np.searchsorted(self.kept_before_gaps, numbers, side="right")
        stored = self.corpus.order[self.first + numbers + gaps]
        return self.corpus.documents[stored], self.corpus.documents[stored + 1]

    def copies_of(self, other: "Documents") -> list[int]:
        """Those with the very tokens of a document of `other`. Only the likely ones are read whole."""
        lengths = np.intersect1d(self.group_lengths, other.group_lengths)
        theirs, their_keys = np.hstack([np.empty((2, 0), np.int64), *other._openings(lengths)])
        distinct_keys, found = np.unique(their_keys), [np.empty((2, 0), np.int64)]
        for block in self._openings(lengths):
            found.append(
                block[:, distinct_keys.take(np.searchsorted(distinct_keys, block[1]), mode="clip") == block[1]]
            )
        mine, my_keys = np.hstack(found)
        known = set(other._hashes(theirs[np.isin(their_keys, my_keys)]))
        return [number for number, key in zip(mine.tolist(), self._hashes(mine), strict=True) if key in known]

    def ids(self, positions: np.ndarray) -> np.ndarray:
        return self.corpus.tokens[positions] & (self.corpus.word_bit - 1)

    def _openings(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """For the documents of these lengths, in blocks: their numbers, and a hash of length and first tokens."""
        wanted = np.isin(self.group_lengths, lengths)
        firsts, cu_sizes = self.cu_group_sizes[:-1][wanted], cumulative(self.group_sizes[wanted])
        for start in range(0, cu_sizes[-1], BLOCK_DOCUMENTS):
            block = np.arange(start, min(start + BLOCK_DOCUMENTS, cu_sizes[-1]))
            groups = np.searchsorted(cu_sizes, block, side="right") - 1
            numbers = firsts[groups] + block - cu_sizes[groups]
            starts, ends = self.extents(numbers)
            keys = ends - starts
            for step in range(OPENING_TOKENS):
                keys = draw(keys, self.ids(np.minimum(starts + step, ends - 1)))
            yield np.stack([numbers, keys])

    def _hashes(self, numbers: np.ndarray) -> Iterator[int]:
        for start, end in zip(*self.extents(numbers), strict=True):
            yield hash(self.ids(np.arange(start, end)).tobytes())


# Gives the numbers of those to leave out.
LeftOut = Callable[[Documents], Iterable[int]]


def split_documents(corpora: Sequence[Corpus], split: Split, left_out: LeftOut = lambda _: ()) -> list[Documents]:
    """A document that one corpus holds out and another has for training is left out of training.

    If all are of format 1 it is left out of the held-out part instead, so that their runs keep their batches.
    """
    giving_way: Split = "heldout" if all(corpus.manifest.version == 1 for corpus in corpora) else "train"
    found = []
    for corpus in corpora:
        documents = Documents(corpus, split)
        copies = set(left_out(documents))
        for other in corpora if split == giving_way else []:
            by_rule = corpus.manifest.heldout_by_rule and other.manifest.heldout_by_rule
            if other.fingerprint != corpus.fingerprint and not by_rule:
                copies.update(documents.copies_of(Documents(other, "train" if split == "heldout" else "heldout")))
        found.append(Documents(corpus, split, sorted(copies)))
    return found
