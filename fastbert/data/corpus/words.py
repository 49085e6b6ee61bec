"""Finds which tokens continue a word: WordPiece's "##" pieces, and Chinese characters inside a word."""

import re

import numpy as np
from tokenizers import Tokenizer

from fastbert.data.ragged import offsets

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"


class WordFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        import opencc

        vocabulary = tokenizer.get_vocab()
        size = max(vocabulary.values()) + 1
        prefix = tokenizer.model.continuing_subword_prefix
        self.is_suffix = np.zeros(size, bool)
        self.is_suffix[[number for token, number in vocabulary.items() if token.startswith(prefix)]] = True
        # The segmenter's dictionary is simplified, so it is shown the simplified form of each character.
        simplify = opencc.OpenCC("t2s").convert
        self.code_points = np.zeros(size, "<u4")
        for token in filter(re.compile(f"[{HAN}]").fullmatch, vocabulary):
            self.code_points[vocabulary[token]] = ord(simplify(token)[0])

    def continues_word(self, ids: np.ndarray, sentence_starts: np.ndarray) -> np.ndarray:
        continues = self.is_suffix[ids]
        code_points = self.code_points[ids]
        han = np.flatnonzero(code_points)
        if len(han):
            opens_run = (np.diff(han, prepend=-2) > 1) | np.isin(han, sentence_starts)
            continues[han] = continues_chinese_word(code_points[han], np.flatnonzero(opens_run))
        return continues


def continues_chinese_word(code_points: np.ndarray, run_starts: np.ndarray) -> np.ndarray:
    """A Chinese character is one token, so segmenting the tokens themselves needs no offsets into the text."""
    import rjieba

    spaced = np.insert(code_points, run_starts, ord(" "))
    words = rjieba.cut(spaced.tobytes().decode("utf-32-le"))
    continues = np.ones(len(spaced), bool)
    continues[offsets(np.fromiter(map(len, words), np.int64))[:-1]] = False
    return continues[spaced != ord(" ")]
