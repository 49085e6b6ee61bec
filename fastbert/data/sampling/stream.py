"""The endless, numbered stream of pre-training examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastbert.data.corpus.stored import Corpus
from fastbert.data.ragged import cumulative, ranges
from fastbert.data.sampling.cutting import FullRows, Pairs, Spans
from fastbert.data.sampling.documents import LeftOut, split_documents
from fastbert.data.sampling.hashing import draw, shuffle
from fastbert.data.sampling.masking import Masker
from fastbert.data.settings import ExampleSettings, Split
from fastbert.data.tokenizer import marks_segments, tokenizer_difference
from fastbert.errors import require


@dataclass
class MaskedExamples:
    """B rows of T tokens in all, packed with no padding, with M tokens to predict. All are int64."""

    input_ids: np.ndarray  # [T]
    token_type_ids: np.ndarray  # [T]
    lengths: np.ndarray  # [B]
    label_rows: np.ndarray  # [M], ascending indices into T
    labels: np.ndarray  # [M]
    next_sentence_label: np.ndarray | None  # [B], 0 where B follows A


class ExampleStream:
    """Example n depends on the corpora, the split, the settings and n alone. Calls change no state."""

    def __init__(
        self, corpora: Sequence[Corpus], split: Split, settings: ExampleSettings, left_out: LeftOut = lambda _: ()
    ) -> None:
        require(corpora, "--data needs at least one corpus")
        tokenizer = corpora[0].tokenizer
        for other in corpora[1:]:
            difference = tokenizer_difference(tokenizer, other.tokenizer)
            require(not difference, f"{corpora[0].path} and {other.path} have different tokenizers: {difference}")
        self.corpora, self.settings = list(corpora), settings
        self.nsp = marks_segments(tokenizer) if settings.nsp is None else settings.nsp
        require(
            not self.nsp or marks_segments(tokenizer),
            f"the tokenizer of {corpora[0].path} has no segments for next-sentence prediction: pass --nsp false",
        )
        cutter = Pairs if self.nsp else FullRows
        self.cutters = [cutter(documents, settings.seq_len) for documents in split_documents(corpora, split, left_out)]
        self.cu_slots = cumulative(np.array([cutter.size for cutter in self.cutters]))
        self.epoch_size = int(self.cu_slots[-1])
        require(
            self.epoch_size,
            f"{', '.join(str(corpus.path) for corpus in corpora)}: too few documents in the {split} split: add text"
            + (", or pass --nsp false" if self.nsp else ""),
        )
        self.masker = Masker(tokenizer, settings.mask_rate)
        self.cls_id, self.sep_id = tokenizer.cls_token_id, tokenizer.sep_token_id
        self.order_key, self.epoch_key, self.span_key, self.mask_key = draw(settings.seed, np.arange(4))

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.row_lengths(list(self.plan(numbers)), len(numbers))

    def take(self, numbers: np.ndarray) -> MaskedExamples:
        plans = list(self.plan(numbers))
        lengths = self.row_lengths(plans, len(numbers))
        cu_seqlens = cumulative(lengths)
        ids = np.full(cu_seqlens[-1], self.sep_id, np.int64)
        ids[cu_seqlens[:-1]] = self.cls_id
        joined = np.zeros(len(ids), bool)
        type_ids = np.zeros(len(ids), np.int64)
        is_random = np.zeros(len(lengths), np.int64)
        for corpus, rows, spans in plans:
            starts = span_starts(spans, cu_seqlens[rows])
            positions = ranges(starts, spans.lengths)
            stored = corpus.tokens[ranges(spans.starts, spans.lengths)]
            ids[positions] = stored & (corpus.word_bit - 1)
            if self.settings.whole_word:
                joined[positions] = stored >= corpus.word_bit
            if spans.is_random is not None:
                is_random[rows] = spans.is_random
                type_ids[ranges(starts[1::2], spans.lengths[1::2] + 1)] = 1
        label_rows, labels = self.masker.mask(ids, joined, lengths, draw(self.mask_key, numbers))
        return MaskedExamples(ids, type_ids, lengths, label_rows, labels, is_random if self.nsp else None)

    def plan(self, numbers: np.ndarray) -> Iterator[tuple[Corpus, np.ndarray, Spans]]:
        """For each corpus, the rows that it supplies and their spans."""
        numbers = np.asarray(numbers, np.int64)
        epochs, positions = np.divmod(numbers, self.epoch_size)
        slots = shuffle(positions, self.epoch_size, draw(self.order_key, epochs))
        epoch_keys, keys = draw(self.epoch_key, epochs), draw(self.span_key, numbers)
        owners = np.searchsorted(self.cu_slots, slots, side="right") - 1
        for owner in np.unique(owners):
            rows = np.flatnonzero(owners == owner)
            spans = self.cutters[owner].spans(slots[rows] - self.cu_slots[owner], epoch_keys[rows], keys[rows])
            yield self.corpora[owner], rows, spans

    @staticmethod
    def row_lengths(plans: list[tuple[Corpus, np.ndarray, Spans]], count: int) -> np.ndarray:
        lengths = np.zeros(count, np.int64)
        for _, rows, spans in plans:
            lengths[rows] = spans.row_lengths()
        return lengths


def span_starts(spans: Spans, row_starts: np.ndarray) -> np.ndarray:
    """Where each span starts in the packed batch."""
    packed = cumulative(spans.lengths + 1)
    return packed[:-1] + np.repeat(row_starts + 1 - packed[cumulative(spans.counts)[:-1]], spans.counts)
