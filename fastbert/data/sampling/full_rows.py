"""Cuts a split into full rows, for masked LM alone.

The documents, each followed by [SEP], form a ring. Each epoch cuts it at another token, and covers it exactly.
"""

import numpy as np

from fastbert.data.ragged import cumulative, ranges
from fastbert.data.sampling.documents import Documents, Slots, Spans
from fastbert.data.sampling.hashing import draws

SPECIAL_TOKENS_A_ROW = 2


class FullRows:
    def __init__(self, documents: Documents, seq_len: int) -> None:
        self.documents = documents
        self.ring = Slots(documents, documents.group_lengths + 1)
        self.room = seq_len - SPECIAL_TOKENS_A_ROW
        self.size = -(-self.ring.count // self.room)

    def spans(self, slots: np.ndarray, epoch_keys: np.ndarray, keys: np.ndarray) -> Spans:
        origins = draws(epoch_keys, 1)[0] % self.ring.count
        # The last row may be one position long, and that must not be a [SEP].
        origins += self.ring.locate(origins)[1] == 0
        firsts = origins + slots * self.room
        lasts = np.minimum(firsts + self.room, origins + self.ring.count) - 1
        laps, positions = np.divmod([firsts, lasts], self.ring.count)
        documents, indices, _ = self.ring.locate(positions)
        documents += laps * self.documents.count

        counts = documents[1] - documents[0] + 1
        starts, ends = self.documents.extents(ranges(documents[0], counts) % self.documents.count)
        cu_counts = cumulative(counts)
        first_spans, last_spans = cu_counts[:-1], cu_counts[1:] - 1
        ends[last_spans] = np.minimum(ends[last_spans], starts[last_spans] + indices[1] + 1)
        starts[first_spans] += indices[0]
        has_text = ends > starts
        return Spans(counts - ~has_text[first_spans], starts[has_text], (ends - starts)[has_text])
