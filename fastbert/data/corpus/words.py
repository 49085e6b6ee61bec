"""Finds the sentences of a paragraph, and the words of Chinese."""

import re
from functools import cache
from typing import Any

import numpy as np
import sentencex

from fastbert.data.ragged import cumulative
from fastbert.tables.read.cells import HAN

IS_HAN = re.compile(f"[{HAN}]")
CLOSERS = "”’」』）)】"
HAS_CHINESE = re.compile(f"[{HAN}。]")
CHINESE_SENTENCE = re.compile(
    rf"""(?:
        [^。！？!?.《]++
        | 《(?:[^《》]{{1,50}}》)?                    # a title may hold a stop
        | (?<![{HAN}])[!?.] | \.(?=[0-9A-Za-z])       # narrow stops count only after Chinese, and not in names
        | [。！？!?.]++[{CLOSERS}]*+[，,、；]         # a comma carries the sentence on
    )*+ [。！？!?.]*[{CLOSERS}]*""",
    re.VERBOSE,
)
SPACED_STOP = re.compile(r"[.!?]\S?\s")
WIDE_SPACE = re.compile("[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")
LONG_SENTENCE = 400
PLAIN_STOP = re.compile(r"(?<=[a-z]{3}[.!?] )(?=[A-Z])")


def split_sentences(paragraph: str) -> list[str]:
    """Chinese stops are unambiguous. The library loses many of them, after brackets of mixed widths for one."""
    if paragraph.isascii() or not HAS_CHINESE.search(paragraph):
        return _split_spaced(paragraph)
    pieces = filter(None, CHINESE_SENTENCE.findall(paragraph))
    return [
        sentence for piece in pieces for sentence in (_split_spaced(piece) if SPACED_STOP.search(piece) else [piece])
    ]


def _split_spaced(text: str) -> list[str]:
    """The library keeps a quotation whole, which in a novel can be a page."""
    sentences: list[str] = []
    for sentence in _segment(text):
        sentences += PLAIN_STOP.split(sentence) if len(sentence) > LONG_SENTENCE else [sentence]
    return sentences


def _segment(text: str) -> list[str]:
    """sentencex 1.0 panics on a space of several bytes before a stop. Its English rules know other scripts' stops."""
    return sentencex.segment("en", text if text.isascii() else WIDE_SPACE.sub(" ", text))


@cache
def _simplifier() -> Any:
    import opencc

    return opencc.OpenCC("t2s")


def simplified_han(text: str) -> int:
    """The code point that the segmenter is shown, as its dictionary is simplified. 0 unless `text` is one character."""
    return ord(_simplifier().convert(text)[0]) if IS_HAN.fullmatch(text) else 0


def continues_chinese_word(code_points: np.ndarray, sentence_starts: np.ndarray) -> np.ndarray:
    """Which of a run of characters go on a Chinese word. They are given by `simplified_han`, so all others are 0."""
    continues = np.zeros(len(code_points), bool)
    if len(han := np.flatnonzero(code_points)):
        import rjieba

        opens_run = (np.diff(han, prepend=-2) > 1) | np.isin(han, sentence_starts)
        spaced = np.insert(code_points[han].astype("<u4"), np.flatnonzero(opens_run), ord(" "))
        words = rjieba.cut(spaced.tobytes().decode("utf-32-le"))
        inside = np.ones(len(spaced), bool)
        inside[cumulative(np.fromiter(map(len, words), np.int64))[:-1]] = False
        continues[han] = inside[spaced != ord(" ")]
    return continues
