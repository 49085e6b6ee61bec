"""Chooses the held-out documents, and lists all documents by split and length.

Documents of one length give equally many examples at any `seq_len`. So with this list a run numbers its
examples from a small table of lengths, and never reads an entry for each document.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastbert.data.corpus.stored import OFFSET
from fastbert.data.sampling.hashing import draw
from fastbert.files import write_whole

HELDOUT_SHARE = 0.05
MOST_HELDOUT_TOKENS = 2_000_000
FEWEST_DOCUMENTS_A_SPLIT = 2
BLOCK_DOCUMENTS = 1 << 20
HELDOUT_BIT = 1 << 62


def differences(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Document numbers, and the steps of a running total with an entry for each, a block at a time."""
    for first in range(0, path.stat().st_size // OFFSET.itemsize - 1, BLOCK_DOCUMENTS):
        steps = np.diff(np.fromfile(path, OFFSET, BLOCK_DOCUMENTS + 1, offset=first * OFFSET.itemsize))
        yield first + np.arange(len(steps)), steps


def choose_heldout(documents: Path, checksums: Path, tokens: int) -> np.ndarray:
    """The documents whose contents hash lowest, until there are enough tokens. Copies of one go together."""
    wanted = min(HELDOUT_SHARE * tokens, MOST_HELDOUT_TOKENS)
    chosen = np.empty((3, 0), np.int64)
    count = 0
    for (numbers, lengths), (_, sums) in zip(differences(documents), differences(checksums), strict=True):
        count += len(numbers)
        # Last come documents too short for a pair, and before them the oversized, shortest first.
        ranks = np.where(lengths > wanted, (1 << 61) + (lengths << 20) + draw(sums, 0) % (1 << 20), draw(sums, 0) >> 2)
        chosen = np.hstack([chosen, [ranks + (lengths < 2) * (1 << 62), lengths, numbers]])
        chosen = chosen[:, np.argsort(chosen[0], kind="stable")]
        enough = int(np.searchsorted(np.cumsum(chosen[1]), wanted)) + 1
        last = min(max(enough, FEWEST_DOCUMENTS_A_SPLIT), chosen.shape[1]) - 1
        chosen = chosen[:, chosen[0] <= chosen[0, last]][:, :MOST_HELDOUT_TOKENS]
    return np.sort(chosen[2, : count - FEWEST_DOCUMENTS_A_SPLIT])


def write_index(folder: Path, heldout: np.ndarray) -> np.ndarray:
    """Writes order.bin by a counting sort, and groups.bin, whose rows it returns."""

    def blocks() -> Iterator[tuple[np.ndarray, list[int], list[int]]]:
        for numbers, lengths in differences(folder / "documents.bin"):
            keys = lengths + np.isin(numbers, heldout) * HELDOUT_BIT
            distinct, counts = np.unique(keys, return_counts=True)
            yield numbers[np.argsort(keys, kind="stable")].astype(OFFSET), distinct.tolist(), counts.tolist()

    sizes: Counter[int] = Counter()
    for _, keys, counts in blocks():
        sizes.update(dict(zip(keys, counts, strict=True)))
    places, place = {}, 0
    for key in sorted(sizes):
        places[key] = place
        place += sizes[key]
    with write_whole(folder / "order.bin") as stream:
        for numbers, keys, counts in blocks():
            for key, members in zip(keys, np.split(numbers, np.cumsum(counts)[:-1]), strict=True):
                stream.seek(places[key] * OFFSET.itemsize)
                stream.write(members.tobytes())
                places[key] += len(members)
    groups = np.array([(*divmod(key, HELDOUT_BIT), sizes[key]) for key in sorted(sizes)], OFFSET)
    with write_whole(folder / "groups.bin") as stream:
        stream.write(groups.tobytes())
    return groups
