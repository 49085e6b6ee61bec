"""Cuts a split's documents into rows: pairs of segments, or full rows."""

from dataclasses import dataclass

import numpy as np

from fastbert.data.ragged import cumulative, ranges
from fastbert.data.sampling.documents import Documents
from fastbert.data.sampling.hashing import draw, draws
from fastbert.errors import require

SHORTER_ONE_IN = 10
LEAST_ROOM = 16  # Enough for a whole word on each side.


@dataclass
class Spans:
    """A row is [CLS], then each of its spans of the corpus followed by [SEP]. Spans are in row order."""

    counts: np.ndarray  # [rows]
    starts: np.ndarray  # [spans]
    lengths: np.ndarray  # [spans]
    is_random: np.ndarray | None = None  # [rows], for pairs

    def row_lengths(self) -> np.ndarray:
        return np.diff(cumulative(self.lengths + 1)[cumulative(self.counts)]) + 1


class Slots:
    """Numbers the slots (chunks, or tokens) of all documents, given how many a document of each group has."""

    def __init__(self, documents: Documents, per_document: np.ndarray) -> None:
        self.first_documents = documents.cu_group_sizes
        self.per_document = per_document
        self.cu_slots = cumulative(per_document * documents.group_sizes)
        self.count = int(self.cu_slots[-1])

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each slot's document, its index there, and how many slots that document has."""
        groups = np.searchsorted(self.cu_slots, slots, side="right") - 1
        documents, indices = np.divmod(slots - self.cu_slots[groups], self.per_document[groups])
        return self.first_documents[groups] + documents, indices, self.per_document[groups]


class FullRows:
    """For masked LM alone. The documents, each followed by [SEP], form a ring that each epoch cuts anew."""

    def __init__(self, documents: Documents, seq_len: int) -> None:
        self.documents = documents
        self.ring = Slots(documents, documents.group_lengths + 1)
        self.room = seq_len - 2  # [CLS] and the last [SEP].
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


class Pairs:
    """For next-sentence prediction. Each document is cut into chunks of about a row, and each chunk is one example.

    That is A, and then either the rest of the chunk or as much text from another document. Equal lengths keep a row's
    length from giving its label away.
    """

    def __init__(self, documents: Documents, seq_len: int) -> None:
        self.documents, self.corpus = documents, documents.corpus
        manifest = self.corpus.manifest
        require(not manifest.pairing_fault(), f"{self.corpus.path}: {manifest.pairing_fault()}")
        self.room = seq_len - 3  # [CLS] and two of [SEP].
        # As in the paper's code, a chunk overshoots its row by part of a sentence, so that trimming leaves it full.
        stride = self.room + min(manifest.tokens // manifest.sentences // 2, self.room // 6)
        lengths = documents.group_lengths
        self.chunks = Slots(documents, np.where(lengths >= 2, -(-lengths // stride), 0))
        self.size = self.chunks.count if documents.count >= 2 else 0

    def spans(self, slots: np.ndarray, epoch_keys: np.ndarray, keys: np.ndarray) -> Spans:
        coin, junction_draw, short_coin, short_draw, *random_draws = draws(keys, 7)
        documents, a_starts, ends = self.chunk(slots, epoch_keys)
        junctions, between_sentences = self.junction(a_starts, ends, junction_draw)
        is_random = coin % 2 == 1
        random_b = self.random_span(documents, ends - junctions, between_sentences, random_draws)
        b_starts, b_ends = np.where(is_random, random_b, [junctions, ends])

        # Trim the longer side, and only at the outer ends, so that a true B still follows A directly.
        least = min(LEAST_ROOM, self.room // 2)
        room = np.where(short_coin % SHORTER_ONE_IN == 0, least + short_draw % (self.room - least), self.room)
        a_room = np.maximum(room - (b_ends - b_starts), room // 2)
        a_starts = self.word_start(np.maximum(a_starts, junctions - a_room), junctions - 1, step=1)
        b_ends = self.word_start(np.minimum(b_ends, b_starts + room - (junctions - a_starts)), b_starts + 1)
        starts = np.column_stack([a_starts, b_starts]).ravel()
        return Spans(np.full(len(slots), 2), starts, np.column_stack([junctions, b_ends]).ravel() - starts, is_random)

    def chunk(self, slots: np.ndarray, epoch_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its document, start and end. Neighbours compute the cut between them alike, so chunks tile a document."""
        documents, indices, counts = self.chunks.locate(slots)
        starts, ends = self.documents.extents(documents)
        even_length = (ends - starts) // counts
        # Cuts move each epoch, and then to a sentence's end, but never so far as to leave under two tokens.
        sway, reach = (even_length - 2) // 6, (even_length - 2) // 2
        shifts = draw(epoch_keys, starts) % (2 * sway + 1) - sway
        steps = np.stack([indices, indices + 1])
        targets = starts + steps * even_length + steps * ((ends - starts) % counts) // counts + shifts
        lows, highs = np.maximum(targets - reach, starts + 2), np.minimum(targets + reach, ends - 2)
        cuts = self.sentence_start(targets, lows, highs)
        return documents, np.where(indices == 0, starts, cuts[0]), np.where(indices + 1 == counts, ends, cuts[1])

    def junction(self, starts: np.ndarray, ends: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where A ends, and whether a sentence does too. A chunk of one sentence is cut between words."""
        sentences = self.corpus.sentences
        first, last = sentences.search(np.stack([starts + 1, ends]))
        between_sentences = last > first
        by_sentence = sentences[first + numbers % np.maximum(last - first, 1)]
        anywhere = starts + 1 + numbers % (ends - starts - 1)
        junctions = self.word_start(np.where(between_sentences, by_sentence, anywhere), ends - 1, step=1)
        return self.word_start(junctions, starts + 1), between_sentences

    def random_span(self, avoid: np.ndarray, lengths: np.ndarray, at_sentence: np.ndarray, numbers: list) -> np.ndarray:
        """Starts and ends in other documents, drawn by length, and cut as a true B would be."""
        documents, _, _ = self.chunks.locate(numbers[0] % self.size)
        count = self.documents.count
        documents = np.where(documents == avoid, (avoid + 1 + numbers[1] % (count - 1)) % count, documents)
        first, last = self.documents.extents(documents)
        reach = self.room // 2
        targets = first + numbers[2] % np.maximum(last - first - lengths + 1, 1)
        sentences = self.sentence_start(
            targets, np.maximum(targets - reach, first), np.minimum(targets + reach, last - 1)
        )
        starts = self.word_start(np.where(at_sentence, sentences, targets), first)
        targets = np.minimum(starts + lengths, last)
        lows, highs = np.maximum(targets - reach, starts + 1), np.minimum(targets + reach, last)
        return np.stack([starts, self.sentence_start(targets, lows, highs)])

    def sentence_start(self, targets: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """The nearest start of a sentence from `lows` to `highs`, or failing that a word's."""
        sentences = self.corpus.sentences
        following = sentences.search(targets)
        before, after = sentences[following - 1], sentences[following]
        use_after = (after <= highs) & ((before < lows) | (after - targets < targets - before))
        return self.word_start(np.where(use_after, after, np.where(before >= lows, before, targets)), lows)

    def word_start(self, positions: np.ndarray, limits: np.ndarray, step: int = -1) -> np.ndarray:
        """Steps each position to the start of a word, but not past its limit."""
        tokens = self.corpus.tokens
        while True:
            inside = (tokens[positions] >= self.corpus.word_bit) & (positions < len(tokens.values))
            inside &= positions > limits if step < 0 else positions < limits
            if not inside.any():
                return positions
            positions = positions + step * inside
