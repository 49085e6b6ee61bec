"""Splits a paragraph into sentences."""

import re

import sentencex

from fastbert.data.corpus.words import HAN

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
        return split_spaced(paragraph)
    pieces = filter(None, CHINESE_SENTENCE.findall(paragraph))
    return [
        sentence for piece in pieces for sentence in (split_spaced(piece) if SPACED_STOP.search(piece) else [piece])
    ]


def split_spaced(text: str) -> list[str]:
    """The library keeps a quotation whole, which in a novel can be a page."""
    sentences: list[str] = []
    for sentence in segment(text):
        sentences += PLAIN_STOP.split(sentence) if len(sentence) > LONG_SENTENCE else [sentence]
    return sentences


def segment(text: str) -> list[str]:
    """sentencex 1.0 panics on a space of several bytes before a stop. Its English rules know other scripts' stops."""
    return sentencex.segment("en", text if text.isascii() else WIDE_SPACE.sub(" ", text))
