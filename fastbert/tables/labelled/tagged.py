"""Sentences of words with a tag each, from CoNLL files, from records, and from raw text with or without spans."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

from tokenizers.pre_tokenizers import BertPreTokenizer

from fastbert.data.corpus.words import HAN
from fastbert.errors import require
from fastbert.tables.labelled.columns import Columns
from fastbert.tables.labelled.labels import declared_absent, label_key, named
from fastbert.tables.labelled.options import Options
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.spans import SPAN_COLUMNS, Span, holds_spans, read_spans, tags_of
from fastbert.tables.read.files import SAMPLE_ROWS, read_lines
from fastbert.tables.read.table import RECORD_FORMATS, Row

CHINESE = f"[{HAN}]"
# Kana, Hangul and Thai, each with its marks. Entities in them often start or end where there is no space.
UNSPACED = (
    "[\u3041-\u30ff\uff66-\uff9d\uac00-\ud7a3\u0e01-\u0e5b][\u3099\u309a\uff9e\uff9f\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]*"
)
# Links, @names and #tags. Tagged piece by piece, they would teach that the names in them are no entities.
HANDLE = re.compile(r"(?<![\w@#])(https?://[!-~]*[A-Za-z0-9/]|[@#][A-Za-z0-9_]++(?!\w))")
ENDS_WITH_TAG = re.compile(r"[ \t](O|[BIESLUM]-\S+|\S+-[BIESLUM])\s*$")
COMMENT = re.compile(r"-DOCSTART-|# \S+ = ")


class Sentence(NamedTuple):
    where: str
    identity: dict[str, Any]
    words: list[str]
    tags: list[str]
    text: str
    """Holds the words in order."""
    spans: list[Span] | None = None
    """The right entities, where the data gives them by their characters."""
    raw: bool = False
    """The data gave the text, and the words were found in it."""

    @property
    def content(self) -> tuple[str, ...]:
        return tuple(self.words)

    def characters(self) -> list[tuple[int, int]]:
        """Where in the text each word starts and ends."""
        found = [(0, 0)]
        for word in self.words:
            start = self.text.index(word, found[-1][1])
            found.append((start, start + len(word)))
        return found[1:]


def _from_words(where: str, identity: dict[str, Any], words: list[str], tags: list[str]) -> Sentence:
    parts = words[:1] + [
        word if re.fullmatch(f"{CHINESE}{{2}}", before[-1:] + word[:1]) else f" {word}"
        for before, word in pairwise(words)
    ]
    return Sentence(where, identity, words, tags, "".join(parts))


def _raw_text(source: TaskSource, row: Row, texts: Sequence[int]) -> str:
    """Every character keeps its position, so that offsets hold for the user's own text."""
    cells = (x if isinstance(x := row.cells[n], str) else source.text(x, row.where) for n in texts)
    return re.sub("[\ud800-\udfff]", "\ufffd", " ".join(cells))


def _from_text(where: str, identity: dict[str, Any], text: str, options: Options) -> Sentence:
    words: list[str] = []
    single = f"{CHINESE}|{UNSPACED}" if options.from_spans else CHINESE
    for number, part in enumerate(HANDLE.split(text) if options.whole_handles else [text]):
        spaced = re.sub(single, r" \g<0> ", part)
        words += [part] if number % 2 else [word for word, _ in BertPreTokenizer().pre_tokenize_str(spaced)]
    return Sentence(where, identity, words, [], text, raw=True)


def _from_row(source: TaskSource, columns: Columns, row: Row, texts: Sequence[int]) -> Sentence:
    return _from_text(row.where, columns.identity(row), _raw_text(source, row, texts), source.options)


def _cuts_a_handle(text: str, spans: Sequence[Span]) -> bool:
    edges = {edge for span in spans for edge in (span.start, span.end)}
    return any(not edges.isdisjoint(range(found.start() + 1, found.end())) for found in HANDLE.finditer(text))


def _column(source: TaskSource, role: str, wanted: str | None, width: int) -> int:
    """Of a CoNLL file: by default the word is first and the tag last, or where training had them."""
    usual, options = {"text": 0, "label": -1}[role], source.options
    if wanted:
        require(wanted.isdecimal() and int(wanted), f"--{role} {wanted}: number a CoNLL column, from 1")
        return usual if role == "label" and int(wanted) == width else int(wanted) - 1
    [trained] = options.column_numbers.get(role) or [usual]
    require(
        trained == usual or width in (1, options.width),
        f"{source.name} has {width} columns, and training read column {trained + 1} of {options.width}: give --{role}",
    )
    return trained if width > 1 else usual


def _fields(line: str) -> list[str]:
    # Not split(): an ideographic or a no-break space can be a word.
    fields = line.rstrip("\n\t ").split("\t") if "\t" in line.rstrip() else line.replace("\t", " ").split(" ")
    return [field.strip(" \n") for field in fields if field.strip(" \n") or "\t" in line.rstrip()]


def _blocks(source: TaskSource) -> Iterator[tuple[str, Sequence[list[str]]]]:
    """Where each sentence of a CoNLL file begins, and its lines' fields."""
    for path in source.files:
        lines = enumerate(read_lines(path, source.settings.encoding), 1)
        for filled, block in groupby(lines, lambda entry: bool(entry[1].strip()) and not COMMENT.match(entry[1])):
            if filled:
                numbers, rows = zip(*((number, _fields(line)) for number, line in block), strict=True)
                yield source.locate(path, f"line {numbers[0]}"), rows


def _conll(source: TaskSource) -> Iterator[Sentence]:
    for number, (where, rows) in enumerate(_blocks(source)):
        width = max(map(len, rows))
        if number == 0:
            word = _column(source, "text", next(iter(source.settings.text), None), width)
            tag = _column(source, "label", source.label, width) if source.labelled else -1
            source.remember(column_numbers={"text": [word], "label": [tag]}, width=width)
        require(max(word, tag) < width, f"{source.name}, {where}: there is no column {max(word, tag) + 1}")
        words = [row[word] if word < len(row) else "" for row in rows]
        yield _from_words(where, {"row": number}, words, [row[tag] if len(row) == width > 1 else "" for row in rows])


def _span_column(columns: Columns) -> list[int]:
    flag, sample = columns.source.label, columns.table.sample
    named = [columns.names.index(name) for name in SPAN_COLUMNS if name in columns.names]
    wanted = [columns.find(flag, "--label")] if flag else [*columns.trained("label"), *named]
    wanted = wanted or ([] if any(columns.names) else [len(columns.names) - 1])
    found = [n for n in wanted if any(holds_spans(row.cells[n]) for row in sample)]
    # The first rows may have no entity.
    found = found or [n for n in wanted if all(row.cells[n] in ([], "[]") for row in sample)]
    has_words = any(name in columns.names for name in ("tokens", "words")) and "nertags" in columns.names
    return found[:1] if flag or not has_words else []


def _with_spans(source: TaskSource, columns: Columns, label: list[int]) -> Iterator[Sentence]:
    texts = columns.texts() if any(columns.names) or source.settings.text else [0]
    require(len(texts) == 1, f"{source.name}: spans count the characters of one text: choose it with --text")
    columns.settle(texts, label)
    rows = []
    for row in columns.table.rows:
        if row.cells[label[0]] is None:
            source.note("texts whose entities are missing, taken to have none", row.where)
        text = _raw_text(source, row, texts)
        spans = sorted(set(read_spans(source, row.where, text, row.cells[label[0]])))
        rows.append((row.where, columns.identity(row), text, spans))
    source.remember(from_spans=True, whole_handles=not any(_cuts_a_handle(text, spans) for *_, text, spans in rows))
    for where, identity, text, spans in rows:
        sentence = _from_text(where, identity, text, source.options)
        yield sentence._replace(tags=tags_of(source, where, sentence.characters(), spans), spans=spans)
    # They named the entities' types, and the model's labels are tags.
    source.label_names = []


def _records(source: TaskSource, columns: Columns) -> Iterator[Sentence]:
    # In Python, a sentence may be the tuple (words, tags).
    first, second = (
        (["1"], ["2"]) if columns.names == ["", ""] and isinstance(columns.table.sample[0].cells[0], list) else ([], [])
    )
    words = columns.named(source.settings.text[:1] or first, "text", [["tokens"], ["words"], ["text"], ["sentence"]])
    layouts, given = [["ner_tags"], ["tags"], ["labels"], ["ner"]], [source.label] if source.label else second
    tags = columns.named(given, "label", layouts) if source.labelled else []
    columns.settle(words, tags)
    raw = columns.names.index("text") if "text" in columns.names else words[0]
    for row in columns.table.rows:
        if isinstance(row.cells[words[0]], str) and not tags:
            yield _from_row(source, columns, row, words)
            continue
        where, lists = row.where, [row.cells[column] or [] for column in words + tags]
        refusal = f"{source.name}, {where}: words and tags must be lists, or a text must have `entities` with spans"
        require(all(isinstance(x, list) for x in lists), refusal)
        texts = [[source.text(value, where) for value in values] for values in lists]
        sentence = _from_words(where, columns.identity(row), texts[0], texts[1] if tags else [])
        yield _in_text(sentence, row.cells[raw])


def _in_text(sentence: Sentence, text: Any) -> Sentence:
    """A record may have its raw text beside its words. Offsets then count in that."""
    if isinstance(text, str) and "".join(text.split()) == "".join(sentence.words):
        with contextlib.suppress(ValueError):
            sentence._replace(text=text).characters()
            return sentence._replace(text=text)
    return sentence


def _raw_texts(source: TaskSource, columns: Columns) -> Iterator[Sentence]:
    columns.settle(texts := columns.texts(), [])
    return (_from_row(source, columns, row, texts) for row in columns.table.rows)


def _is_conll(source: TaskSource) -> bool:
    if source.suffix not in (".txt", ".tsv", ".csv"):
        return True
    lines = list(islice(filter(str.strip, read_lines(source.files[0], source.settings.encoding)), SAMPLE_ROWS))
    if source.labelled:
        return not any(re.search(r"\[\s*([\[(]\s*\d+\s*,|{\s*[\"'])", line) for line in lines)
    return 2 * sum(bool(ENDS_WITH_TAG.search(line)) for line in lines) > len(lines)


def read_sentences(source: TaskSource) -> Iterator[Sentence]:
    has_records, source.keeps_spaces = source.memory or source.suffix in RECORD_FORMATS, True
    if not has_records and _is_conll(source):
        sentences = _conll(source)
    else:
        columns = Columns(source)
        if source.labelled and (label := _span_column(columns)):
            sentences = _with_spans(source, columns, label)
        else:
            sentences = (_records if has_records or source.labelled else _raw_texts)(source, columns)
    if not source.labelled:
        yield from sentences
        return
    absent = declared_absent(source) or {"-1", "-100"}
    for sentence in sentences:
        tags = ["" if label_key(tag) in absent else named(tag, sentence.where, source) for tag in sentence.tags]
        if len(tags) == len(sentence.words) > 0 and all(tags):
            yield sentence._replace(tags=tags)
        else:
            source.note("sentences that lack a tag for each word, left out", sentence.where)
