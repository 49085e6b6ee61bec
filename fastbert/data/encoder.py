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
        if not (self.stops_at_spaces and sentences):
            return self.encode_each(sentences)
        numbers: dict[str, int] = defaultdict(count().__next__)
        words = np.fromiter(map(numbers.__getitem__, " ".join(sentences).split(" ")), np.int64)
        word_counts = np.fromiter((sentence.count(" ") + 1 for sentence in sentences), np.int64)
        ids, edges = self.encode_each(list(numbers))
        lengths = np.diff(edges)[words]
        return ids[ranges(edges[words], lengths)], offsets(lengths)[offsets(word_counts)]

    def encode_each(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        batches = (texts[start : start + TEXTS_A_CALL] for start in range(0, len(texts), TEXTS_A_CALL))
        encode = self.tokenizer.encode_batch_fast
        encoded = [encoding.ids for batch in batches for encoding in encode(batch, add_special_tokens=False)]
        edges = offsets(np.fromiter(map(len, encoded), np.int64))
        return np.fromiter(chain.from_iterable(encoded), self.id_type, edges[-1]), edges
