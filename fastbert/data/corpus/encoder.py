"""Turns sentences into ids, tokenizing each distinct word only once."""

from collections import defaultdict
from itertools import chain, count

import numpy as np
from tokenizers import Tokenizer
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from fastbert.data.ragged import offsets, ranges

TEXTS_A_CALL = 512


class Encoder:
    def __init__(self, definition: str) -> None:
        self.tokenizer = Tokenizer.from_str(definition)
        self.tokenizer.encode_special_tokens = True  # A literal "[MASK]" stays text.
        self.id_type = np.min_scalar_type(max(self.tokenizer.get_vocab().values()))
        # BERT's own steps never look across a space. Another tokenizer's might, so it gets whole sentences.
        self.stops_at_spaces = (
            isinstance(self.tokenizer.normalizer, BertNormalizer)
            and isinstance(self.tokenizer.pre_tokenizer, BertPreTokenizer)
            and all(len(added.content.split()) == 1 for added in self.tokenizer.get_added_tokens_decoder().values())
        )

    def encode(self, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the sentences, and each sentence's offset in them."""
        if not self.stops_at_spaces:
            return self.encode_each(sentences)
        numbers: dict[str, int] = defaultdict(count().__next__)
        spellings = chain.from_iterable(sentence.split(" ") for sentence in sentences)
        words = np.fromiter(map(numbers.__getitem__, spellings), np.int64)
        word_counts = np.fromiter((sentence.count(" ") + 1 for sentence in sentences), np.int64)
        ids, edges = self.encode_each(list(numbers))
        lengths = np.diff(edges)[words]
        return ids[ranges(edges[words], lengths)], offsets(lengths)[offsets(word_counts)]

    def encode_each(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids = [np.empty(0, self.id_type)]
        lengths: list[int] = []
        for start in range(0, len(texts), TEXTS_A_CALL):
            batch = self.tokenizer.encode_batch_fast(texts[start : start + TEXTS_A_CALL], add_special_tokens=False)
            ids.append(np.fromiter(chain.from_iterable(encoding.ids for encoding in batch), self.id_type))
            lengths.extend(map(len, batch))
        return np.concatenate(ids), offsets(np.array(lengths, np.int64))
