"""Keeps documents that a model was trained on out of its held-out scores.

A corpus departs from the rule by which documents are held out if it has a giant document, or too few to train on. Once
it has grown, it may hold out one that it had for training. So a model notes such documents, and no others.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastbert.data.corpus.heldout import FEWEST_DOCUMENTS_A_SPLIT, GIANT_SHARE
from fastbert.data.ragged import ranges
from fastbert.data.sampling.documents import Documents
from fastbert.data.sampling.hashing import draw
from fastbert.errors import InputError

# The key of a model's config that lists each corpus's fingerprint, with the lengths and hashes of those documents.
CORPORA = "fastbert_corpora"
NOTED_DOCUMENTS = 128
HASHED_TOKENS = 32


def _hashes(documents: Documents, numbers: np.ndarray) -> list[str]:
    """Of tokens from all through each."""
    starts, ends = documents.extents(numbers)
    keys = lengths = ends - starts
    for step in range(HASHED_TOKENS):
        keys = draw(keys, documents.ids(starts + step * lengths // HASHED_TOKENS))
    return [f"{length}:{key >> 31:08x}" for length, key in zip(lengths.tolist(), keys.tolist(), strict=True)]


def _noted(config: Any) -> dict[str, str]:
    noted = getattr(config, CORPORA, {})
    if not (isinstance(noted, dict) and all(isinstance(hashes, str) for hashes in noted.values())):
        raise InputError(f"--model has a damaged {CORPORA} in its config.json: remove it")
    return noted


def _may_change_sides(training: Documents) -> np.ndarray:
    """Their numbers. In format 1, which had another rule, any may, and the longest stand for all."""
    manifest = training.corpus.manifest
    longest = np.arange(max(training.count - NOTED_DOCUMENTS, 0), training.count)
    if manifest.heldout_by_rule:
        return longest[:0]
    if manifest.version == 1 or training.count <= FEWEST_DOCUMENTS_A_SPLIT:
        return longest
    starts, ends = training.extents(longest)
    return longest[ends - starts > GIANT_SHARE * manifest.tokens]


def note_corpora(config: Any, training: Iterable[Documents]) -> None:
    noted = dict(_noted(config))
    for documents in training:
        key, hashes = documents.corpus.fingerprint[:16], _hashes(documents, _may_change_sides(documents))
        noted[key] = " ".join(sorted({*noted.get(key, "").split(), *hashes}))
    setattr(config, CORPORA, noted)


def seen_documents(config: Any, documents: Documents) -> list[int]:
    """The numbers of those that the model has noted of other corpora."""
    others = (hashes for key, hashes in _noted(config).items() if not documents.corpus.fingerprint.startswith(key))
    noted = set(" ".join(others).split())
    lengths = {entry.partition(":")[0] for entry in noted}
    groups = np.flatnonzero([str(length) in lengths for length in documents.group_lengths.tolist()])
    numbers = ranges(documents.cu_group_sizes[groups], documents.group_sizes[groups])
    return [number for number, x in zip(numbers.tolist(), _hashes(documents, numbers), strict=True) if x in noted]
