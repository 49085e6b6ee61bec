"""Sentences of words with a tag each, from CoNLL files and from records, and plain text split into words."""

import re
from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from typing import NamedTuple

from tokenizers.pre_tokenizers import BertPreTokenizer

from fastbert.data.corpus.words import HAN
from fastbert.data.labelled.columns import Columns
from fastbert.data.labelled.texts import cell_text, read_texts
from fastbert.data.read.delimited import SAMPLE
from fastbert.data.read.files import extension, read_lines
from fastbert.data.read.source import DataSource
from fastbert.data.read.tables import RECORD_FORMATS, read_table
from fastbert.errors import require

CHINESE = f"[{HAN}]"
ENDS_WITH_TAG = re.compile(r"[ \t](O|[BIESLUM]-\S+)\s*$")
COMMENT = re.compile(r"-DOCSTART-|# \S+ = ")


class Sentence(NamedTuple):
    place: str
    words: list[str]
    tags: list[str]
    text: str
    """Holds the words in order."""


def _from_words(place: str, words: list[str], tags: list[str]) -> Sentence:
    parts = words[:1] + [
        word if re.fullmatch(f"{CHINESE}{{2}}", before[-1:] + word[:1]) else f" {word}"
        for before, word in pairwise(words)
    ]
    return Sentence(place, words, tags, "".join(parts))


def _from_text(place: str, text: str) -> Sentence:
    spaced = re.sub(CHINESE, r" \g<0> ", text)
    return Sentence(place, [word for word, _ in BertPreTokenizer().pre_tokenize_str(spaced)], [], text)


def _column(wanted: str | None, flag: str, default: int) -> int:
    require(not wanted or (wanted.isdecimal() and int(wanted)), f"{flag} {wanted}: number a CoNLL column, from 1")
    return int(wanted) - 1 if wanted else default


def _fields(line: str) -> list[str]:
    # Not split(): an ideographic or a no-break space can be a word.
    fields = line.rstrip("\n\t ").split("\t") if "\t" in line.rstrip() else line.replace("\t", " ").split(" ")
    return [field.strip(" \n") for field in fields if field.strip(" \n") or "\t" in line.rstrip()]


def _conll(source: DataSource) -> Iterator[Sentence]:
    word = _column(next(iter(source.settings.text), None), "--text", 0)
    tag = _column(source.label, "--label", -1)
    lines = enumerate(read_lines(source.path, source.settings.encoding), 1)
    for filled, block in groupby(lines, lambda entry: bool(entry[1].strip()) and not COMMENT.match(entry[1])):
        if not filled:
            continue
        numbers, rows = zip(*((number, _fields(line)) for number, line in block), strict=True)
        width, place = max(map(len, rows)), f"line {numbers[0]}"
        require(max(word, tag) < width, f"{source.path}, {place}: there is no column {max(word, tag) + 1}")
        words = [row[word] if word < len(row) else "" for row in rows]
        yield _from_words(place, words, [row[tag] if len(row) == width > 1 else "" for row in rows])


def _records(source: DataSource) -> Iterator[Sentence]:
    table = read_table(source, ())
    source.require_examples(len(table.sample))
    columns = Columns(source, table)
    words = columns.named(source.settings.text[:1], [["tokens"], ["words"], ["text"], ["sentence"]], "--text")
    names = [["ner_tags"], ["tags"], ["labels"], ["ner"]]
    tags = columns.named([source.label] if source.label else [], names, "--label") if source.labelled else []
    for place, cells in table.rows:
        if isinstance(cells[words[0]], str) and not tags:
            yield _from_text(place, cell_text(cells[words[0]], source, place))
            continue
        lists = [cells[column] or [] for column in words + tags]
        require(all(isinstance(x, list) for x in lists), f"{source.path}, {place}: words and tags must be lists")
        texts = [[cell_text(value, source, place) for value in values] for values in lists]
        yield _from_words(place, texts[0], texts[1] if tags else [])


def _is_conll(source: DataSource) -> bool:
    if source.labelled or extension(source.path) not in (".txt", ".tsv", ".csv"):
        return True
    lines = list(islice(filter(str.strip, read_lines(source.path, source.settings.encoding)), SAMPLE))
    return 2 * sum(bool(ENDS_WITH_TAG.search(line)) for line in lines) > len(lines)


def read_sentences(source: DataSource) -> Iterator[Sentence]:
    if extension(source.path) in RECORD_FORMATS:
        sentences = _records(source)
    elif _is_conll(source):
        sentences = _conll(source)
    else:
        sentences = (_from_text(row.place, " ".join(row.texts)) for row in read_texts(source))
    for sentence in sentences:
        if not source.labelled or (len(sentence.tags) == len(sentence.words) > 0 and all(sentence.tags)):
            yield sentence
        else:
            source.note("sentences that lack a tag for each word, left out", sentence.place)
