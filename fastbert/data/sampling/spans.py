"""What the two ways of cutting a corpus into examples share: a split's documents, and the spans they return."""

from dataclasses import dataclass

import numpy as np

from fastbert.data.corpus.stored import Corpus
from fastbert.data.ragged import offsets
from fastbert.data.settings import Split


@dataclass
class Spans:
    """A row is [CLS], then each of its spans of the corpus followed by [SEP]. Spans are in row order."""

    counts: np.ndarray  # [rows]
    starts: np.ndarray  # [spans]
    lengths: np.ndarray  # [spans]
    is_random: np.ndarray | None = None  # [rows], for pairs

    def row_lengths(self) -> np.ndarray:
        return np.diff(offsets(self.lengths + 1)[offsets(self.counts)]) + 1


class Documents:
    """A split's documents, numbered group by group. The documents of a group have one length."""

    def __init__(self, corpus: Corpus, split: Split) -> None:
        self.corpus = corpus
        is_heldout, lengths, sizes = corpus.groups.T
        wanted = np.isin(is_heldout, {"train": [0], "heldout": [1], "all": [0, 1]}[split])
        self.group_lengths, self.group_sizes = lengths[wanted], sizes[wanted]
        self.group_edges = offsets(self.group_sizes)
        self.count = int(self.group_edges[-1])
        self.order = corpus.order[-self.count :] if split == "heldout" else corpus.order[: self.count]

    def bounds(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = self.order[numbers]
        return self.corpus.documents[places], self.corpus.documents[places + 1]


class Slots:
    """Numbers the slots of all documents, given how many a document of each group has."""

    def __init__(self, documents: Documents, per_document: np.ndarray) -> None:
        self.first_documents = documents.group_edges
        self.per_document = per_document
        self.edges = offsets(per_document * documents.group_sizes)
        self.count = int(self.edges[-1])

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each slot's document, its place there, and how many slots that document has."""
        groups = np.searchsorted(self.edges, slots, side="right") - 1
        documents, places = np.divmod(slots - self.edges[groups], self.per_document[groups])
        return self.first_documents[groups] + documents, places, self.per_document[groups]
