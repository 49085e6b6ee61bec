"""Turns paragraphs into ids, and finds where their sentences and words start."""

import re
from collections import defaultdict
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from fastbert.data.corpus.words import continues_chinese_word, simplified_han, split_sentences
from fastbert.data.ragged import cumulative, ranges
from fastbert.tables.read.cells import HAN

TEXTS_A_CALL = 512
# These end a word though no space follows: Chinese, and its punctuation.
UNSPACED = re.compile(f"[{HAN}\u3001-\u3004\u3008-\u3020\uff01-\uff0f\uff1a-\uff20]")
# An added token of these characters holds neither a space nor a sentence's end.
UNBROKEN = re.compile(r"[\w<>\[\]/|#@$-]+")


class Encoded(NamedTuple):
    ids: np.ndarray
    continues: np.ndarray
    """Whether each token goes on the word of the one before."""
    sentence_lengths: np.ndarray
    sentence_counts: np.ndarray
    """For each paragraph."""


class Encoder:
    """Made from a tokenizer's `prose_definition`, so that a worker never imports transformers."""

    def __init__(self, definition: str) -> None:
        self.tokenizer = tokenizer = Tokenizer.from_str(definition)
        tokenizer.encode_special_tokens = True  # A literal "[MASK]" stays text.
        numbers = tokenizer.get_vocab()
        size = max(numbers.values()) + 1
        self.id_type = np.min_scalar_type(size - 1)
        # BERT's own steps never look across a space, and make each Chinese character a token.
        self.stops_at_spaces = (
            isinstance(tokenizer.model, WordPiece)
            and isinstance(tokenizer.normalizer, BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, BertPreTokenizer)
            and all(UNBROKEN.fullmatch(added.content) for added in tokenizer.get_added_tokens_decoder().values())
        )
        if self.stops_at_spaces:
            prefix, ids = tokenizer.model.continuing_subword_prefix, list(numbers.values())
            self.is_suffix, self.code_points = np.zeros(size, bool), np.zeros(size, np.uint32)
            self.is_suffix[ids] = [token.startswith(prefix) for token in numbers]
            self.code_points[ids] = list(map(simplified_han, numbers))

    def encode(self, paragraphs: list[str], follows: list[bool]) -> Encoded:
        """A paragraph that `follows` another in its document is read after a space, as BPE tells " The" from "The"."""
        if self.stops_at_spaces or not paragraphs:
            return self._encode_words(paragraphs)
        batches = [
            self._encode_in_context(paragraphs[start : start + TEXTS_A_CALL], follows[start : start + TEXTS_A_CALL])
            for start in range(0, len(paragraphs), TEXTS_A_CALL)
        ]
        return Encoded(*map(np.concatenate, zip(*batches, strict=True)))

    def _encode_words(self, paragraphs: list[str]) -> Encoded:
        """Tokenizes each distinct word only once."""
        split = list(map(split_sentences, paragraphs))
        sentences = list(chain.from_iterable(split))
        numbers: dict[str, int] = defaultdict(count().__next__)
        spellings = chain.from_iterable(sentence.split(" ") for sentence in sentences)
        words = np.fromiter(map(numbers.__getitem__, spellings), np.int64)
        word_counts = np.fromiter((sentence.count(" ") + 1 for sentence in sentences), np.int64)
        word_ids, word_lengths = self._encode_each(list(numbers))
        lengths = word_lengths[words]
        ids = word_ids[ranges(cumulative(word_lengths)[words], lengths)]
        cu_sentences = cumulative(lengths)[cumulative(word_counts)]
        continues = np.zeros(0, bool)
        if len(ids):
            continues = self.is_suffix[ids] | continues_chinese_word(self.code_points[ids], cu_sentences)
        return Encoded(ids, continues, np.diff(cu_sentences), np.fromiter(map(len, split), np.int64))

    def _encode_each(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids = [np.empty(0, self.id_type)]
        lengths: list[int] = []
        for start in range(0, len(texts), TEXTS_A_CALL):
            batch = self.tokenizer.encode_batch_fast(texts[start : start + TEXTS_A_CALL], add_special_tokens=False)
            ids.append(np.fromiter(chain.from_iterable(encoding.ids for encoding in batch), self.id_type))
            lengths.extend(map(len, batch))
        return np.concatenate(ids), np.array(lengths, np.int64)

    def _encode_in_context(self, paragraphs: list[str], follows: list[bool]) -> Encoded:
        """Tokenizes whole paragraphs, and finds sentences and words from the characters that each token covers."""
        texts = [" " * after + paragraph for paragraph, after in zip(paragraphs, follows, strict=True)]
        batch = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in batch), self.id_type)
        token_counts = np.fromiter(map(len, batch), np.int64)
        cu_characters = cumulative(np.fromiter(map(len, texts), np.int64))
        text_starts = np.repeat(cu_characters[:-1], token_counts)
        covered = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in batch))
        starts, ends = np.fromiter(covered, np.int64).reshape(-1, 2).T + text_starts

        cuts = [start + _sentence_ends(text) for start, text in zip(cu_characters[:-1], texts, strict=True)]
        sentence_ends = np.concatenate(cuts)
        cu_sentences = np.searchsorted(np.maximum.accumulate(starts), np.append(0, sentence_ends))

        words = np.fromiter(chain.from_iterable(encoding.word_ids for encoding in batch), np.int64)
        continues = (np.diff(words, prepend=-1) == 0) & (np.diff(text_starts, prepend=-1) == 0)
        # Tokens that share a character, such as its bytes, stay together.
        shares = starts < np.append(0, ends)[:-1]
        continues &= shares | ~_opens_unspaced_word("".join(texts), sentence_ends)[starts]
        continues[cu_sentences[cu_sentences < len(ids)]] = False
        return Encoded(ids, continues, np.diff(cu_sentences), np.fromiter(map(len, cuts), np.int64))


def _sentence_ends(text: str) -> np.ndarray:
    """In characters. The space between two sentences goes with the second, as it does in its first token."""
    ends, done = [], 0
    for sentence in split_sentences(text)[:-1]:
        ends.append(done + len(sentence.rstrip()))
        done += len(sentence)
    return np.array([*ends, len(text)], np.int64)


def _opens_unspaced_word(text: str, sentence_starts: np.ndarray) -> np.ndarray:
    """For each character, and the end: whether a word starts there that the tokenizer's spaces would not show."""
    if not UNSPACED.search(text):
        return np.zeros(len(text) + 1, bool)
    points, which = np.unique(np.frombuffer(f"{text} ".encode("utf-32-le"), "<u4"), return_inverse=True)
    characters = list(map(chr, points.tolist()))
    unspaced = np.array([bool(UNSPACED.match(character)) for character in characters])[which]
    han = np.array(list(map(simplified_han, characters)))[which]
    return (unspaced | np.roll(unspaced, 1)) & ~continues_chinese_word(han, sentence_starts)
