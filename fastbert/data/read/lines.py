"""Readers of line-based formats. Each turns lines into paragraphs, with BREAK where a document ends."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

BREAK = ""
LONGEST_PARAGRAPH_IN_LINES = 1000

SENTENCE_END = r"""(?:[.!?]["'”’)\]]*(?=\s|$)|[。！？][”’」』）]*)"""
INNER_SENTENCE_END = re.compile(SENTENCE_END + r"\s*\w")
FINAL_SENTENCE_END = re.compile(SENTENCE_END + "$")
WIKIEXTRACTOR_TAG = re.compile(r"<doc(?: [^\n]*)?>|</doc>", re.IGNORECASE)
LINE_BREAK_TAG = re.compile(r"<br\s*/?>")
WIKITEXT_HEADING = re.compile(r"((?:= )+)(.*?[^=])(?: =)+")
WIKITEXT_JOINER = re.compile(r" @([-,.])@ ")
GUTENBERG_MARK = re.compile(r"\*\*\* ?(START|END) OF TH\w+ PROJECT GUTENBERG", re.IGNORECASE)


def read_text(lines: Iterable[str]) -> Iterator[str]:
    return map(str.strip, lines)


def read_wrapped(lines: Iterable[str]) -> Iterator[str]:
    """Here a blank line ends a paragraph, not a document."""
    paragraph: list[str] = []
    for line in read_text(lines):
        if line:
            paragraph.append(line)
        if paragraph and (not line or len(paragraph) == LONGEST_PARAGRAPH_IN_LINES):
            yield " ".join(paragraph)
            paragraph = []
    yield " ".join(paragraph)


def read_gutenberg(lines: Iterable[str]) -> Iterator[str]:
    """The wrapped text between the START and END marks: the rest is the same licence in every book."""
    inside = False

    def in_book(line: str) -> bool:
        nonlocal inside
        if mark := GUTENBERG_MARK.match(line):
            inside = mark[1].upper() == "START"
        return inside and not mark

    for is_book, section in groupby(lines, in_book):
        yield from read_wrapped(section) if is_book else [BREAK]


def read_wikiextractor(lines: Iterable[str]) -> Iterator[str]:
    for line in filter(None, read_text(lines)):
        if WIKIEXTRACTOR_TAG.fullmatch(line):
            yield BREAK
        elif paragraph := LINE_BREAK_TAG.sub(" ", html.unescape(line)).strip():
            yield paragraph


def read_wikitext(lines: Iterable[str]) -> Iterator[str]:
    after_blank = True
    for line in read_text(lines):
        # Legends of tables look like titles too, but follow text directly.
        heading = WIKITEXT_HEADING.fullmatch(line)
        if heading and heading[1] == "= " and after_blank:
            yield BREAK
        if line:
            yield WIKITEXT_JOINER.sub(r"\1", heading[2] if heading else line)
        after_blank = not line


def looks_wrapped(lines: list[str]) -> bool:
    """Whether lines end at a margin, wherever the sentences do. Widths are in bytes, to suit Chinese too."""
    stripped = [line.rstrip() for line in lines]
    prose = [line for line, following in pairwise(stripped) if following and len(line.encode()) >= 40]
    if len(prose) < 5:
        return False
    widths = sorted(len(line.encode()) for line in prose)
    margin = widths[len(widths) * 9 // 10]
    at_margin = sum(width >= 0.75 * margin for width in widths)
    if margin > 200 or at_margin < 0.6 * len(prose):
        return False
    ending = sum(bool(FINAL_SENTENCE_END.search(line)) for line in prose)
    running_on = sum(bool(INNER_SENTENCE_END.search(line)) for line in prose)
    return ending < 0.4 * len(prose) and running_on > 0.1 * len(prose)
