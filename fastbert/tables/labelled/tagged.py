"""Sentences of words with a tag each, from CoNLL files, from records, and from raw text with or without spans."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers.pre_tokenizers import BertPreTokenizer

from fastbert.errors import InputError, require
from fastbert.tables.labelled.columns import Columns
from fastbert.tables.labelled.labels import MARKED_TAG, check_classes, declared_absent, named
from fastbert.tables.labelled.options import Options
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.spans import SPAN_COLUMNS, Span, counts_utf16, holds_spans, read_spans, tags_of
from fastbert.tables.labelled.texts import literal
from fastbert.tables.read.cells import HAN, label_key
from fastbert.tables.read.files import WORKBOOKS, read_lines
from fastbert.tables.read.table import Row

CHINESE = f"[{HAN}]"
# Kana, Hangul and Thai, each with its marks. Entities in them often start or end where there is no space.
UNSPACED = (
    "[\u3041-\u30ff\uff66-\uff9d\uac00-\ud7a3\u0e01-\u0e5b][\u3099\u309a\uff9e\uff9f\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]*"
)
# Links, @names and #tags. Tagged piece by piece, they would teach that the names in them are no entities.
HANDLE = re.compile(r"(?<![\w@#])(https?://[!-~]*[A-Za-z0-9/]|[@#][A-Za-z0-9_]++(?!\w))")
TAGGED_LINE = re.compile(r"[ \t](O|[BIESLUM]-\S+|\S+-[BIESLUM])\s*$|^\d+(\t[^\t]+){2}\t[A-Z_]+(\t[^\t]+){6}$")
LISTS_IN_CELLS = re.compile(r"""\[\s*([\[(]\s*\d+\s*,|{\s*["'])|\[["'][^]]*["']\]"?[,;\t]"?\[""")
COMMENT = re.compile(r"-DOCSTART-|# \S+ = ")
# Where lines are numbered, as in CoNLL-U: a comment, a contraction whose words follow, or a word that is left out.
NO_WORD = re.compile(r"#.*|\d+[-.]\d+")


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


def _column(source: TaskSource, role: str, wanted: str | None, usual: int, width: int) -> int:
    """Of a CoNLL file: the flag's, or training's. Saved with the model, 0 and -1 stand for any file's usual ones."""
    mark, options = {"text": 0, "label": -1}[role], source.options
    require(not wanted or (wanted.isdecimal() and int(wanted)), f"--{role} {wanted}: number a CoNLL column, from 1")
    [column] = [int(wanted) - 1] if wanted else options.column_numbers.get(role) or [mark]
    differs = f"{source.name} has {width} columns, and training read column {column + 1} of {options.width}"
    require(wanted or column == mark or width in (1, options.width), f"{differs}: give --{role}")
    column = usual if not wanted and (column == mark or width == 1) else column
    require(column < width, f"{source.name} has no column {column + 1}")
    source.remember(column_numbers=options.column_numbers | {role: [mark if column == usual else column]}, width=width)
    return column


def _lines(source: TaskSource, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields. Between sentences it has none."""
    for number, line in enumerate(read_lines(path, source.settings.encoding), 1):
        # Not split(): an ideographic or a no-break space can be a word.
        fields = line.rstrip("\n\t ").split("\t") if "\t" in line.rstrip() else re.findall(r"[^ \t\n]+", line)
        if fields[1:] and all(re.fullmatch('".+"', field) for field in fields):
            fields = [field[1:-1].replace('""', '"') for field in fields]
        yield number, [field.strip(" ") for field in fields] if line.strip() and not COMMENT.match(line) else []


def _conll(source: TaskSource, path: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Where each sentence begins, its words and its tags. All the lines decide which columns those are."""
    widths, marked, numbered = Counter[int](), Counter[int](), True
    for fields in (fields for _, fields in _lines(source, path) if fields):
        widths[len(fields)] += not fields[0].startswith("#")
        marked.update(n for n, field in enumerate(fields) if MARKED_TAG.fullmatch(field.lower()))
        numbered = numbered and (fields[0].isdecimal() or bool(NO_WORD.fullmatch(fields[0])))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    numbered = numbered and width > 1 and widths[width] > 0
    word = _column(source, "text", next(iter(source.settings.text), None), int(numbered), width)
    usual = 3 if numbered and width == 10 else width - 1
    tag = _column(source, "label", source.label, usual, width) if source.labelled else usual
    if source.labelled and not source.label and tag == usual:
        for n in (n for n, count in marked.items() if count > 0.9 * widths.total() > 2 * marked[tag]):
            raise InputError(f"{path}: the tags seem to be in column {n + 1}, not {tag + 1}: give --text and --label")

    def is_aside(row: list[str]) -> bool:
        return bool(NO_WORD.fullmatch(row[0])) if numbered else row[0].split(" ")[0] == "#" and len(row) != width

    lines = (line for line in _lines(source, path) if not (line[1] and is_aside(line[1])))
    for block in (list(block) for filled, block in groupby(lines, lambda line: bool(line[1])) if filled):
        words = [row[word] if word < len(row) else "" for _, row in block]
        tags = [row[tag] if len(row) == width and tag != word else "" for _, row in block]
        unspecified = tag == 3 and width == 10 and "_" in tags
        yield source.locate(path, f"line {block[0][0]}"), words, [] if unspecified else tags


def _span_column(columns: Columns) -> list[int]:
    flag, rows = columns.source.label, columns.held
    named = [columns.names.index(name) for name in SPAN_COLUMNS if name in columns.names]
    wanted = [columns.find(flag, "--label")] if flag else [*columns.trained("label"), *named]
    wanted = wanted or ([] if any(columns.names) else [len(columns.names) - 1])
    found = [n for n in wanted if any(holds_spans(row.cells[n]) for row in rows)]
    found = found or [n for n in wanted if all(row.cells[n] in ([], "[]") for row in rows)]
    has_words = any(name in columns.names for name in ("tokens", "words")) and "nertags" in columns.names
    return found[:1] if flag or not has_words else []


def _with_spans(source: TaskSource, columns: Columns, label: list[int]) -> Iterator[Sentence]:
    texts = columns.texts() if any(columns.names) or source.settings.text else [0]
    require(len(texts) == 1, f"{source.name}: spans count the characters of one text: choose it with --text")
    columns.settle(texts, label)
    rows, cells = [], [(_raw_text(source, row, texts), row.cells[label[0]]) for row in columns.held]
    utf16 = counts_utf16(cells)
    for row, (text, cell) in zip(columns.held, cells, strict=True):
        if cell is None:
            source.note("texts whose entities are missing, taken to have none", row.where)
        spans = sorted(set(read_spans(source, row.where, text, cell, utf16)))
        rows.append((row.where, columns.identity(row), text, spans))
    source.remember(from_spans=True, whole_handles=not any(_cuts_a_handle(text, spans) for *_, text, spans in rows))
    for where, identity, text, spans in rows:
        sentence = _from_text(where, identity, text, source.options)
        yield sentence._replace(tags=tags_of(source, where, sentence.characters(), spans), spans=spans)
    # They named the entities' types, and the model's labels are tags.
    source.label_names = []


def _records(source: TaskSource, columns: Columns) -> Iterator[Sentence]:
    # In Python, a sentence may be the tuple (words, tags).
    pairs = columns.names == ["", ""] and isinstance(columns.held[0].cells[0], list)
    first, second = (["1"], ["2"]) if pairs else ([], [])
    words = columns.named(source.settings.text[:1] or first, "text", [["tokens"], ["words"], ["text"], ["sentence"]])
    layouts, given = [["ner_tags"], ["tags"], ["labels"], ["ner"]], [source.label] if source.label else second
    tags = columns.named(given, "label", layouts) if source.labelled else []
    columns.settle(words, tags)
    raw = columns.names.index("text") if "text" in columns.names else words[0]
    for row in columns.table.rows:
        if isinstance(row.cells[words[0]], str) and not tags:
            yield _from_row(source, columns, row, words)
            continue
        where, lists = row.where, [literal(row.cells[column]) or [] for column in words + tags]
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


def _is_conll(source: TaskSource) -> bool:
    if source.suffix not in (".txt", ".tsv", ".csv"):
        return not source.has_records and source.suffix not in WORKBOOKS
    lines = (line for path in source.files for line in read_lines(path, source.settings.encoding) if line.strip())
    if source.labelled:
        return not any(map(LISTS_IN_CELLS.search, lines))
    return sum(1 if TAGGED_LINE.search(line) else -1 for line in lines if line[0] != "#") > 0


def _sentences(source: TaskSource) -> Iterator[Sentence]:
    source.keeps_spaces = True
    if _is_conll(source):
        found = enumerate(sentence for path in source.files for sentence in _conll(source, path))
        return (_from_words(where, {"row": number}, words, tags) for number, (where, words, tags) in found)
    columns = Columns(source)
    if source.labelled and (label := _span_column(columns)):
        return _with_spans(source, columns, label)
    if source.has_records or source.labelled:
        return _records(source, columns)
    columns.settle(texts := columns.texts(), [])
    return (_from_row(source, columns, row, texts) for row in columns.table.rows)


def read_sentences(source: TaskSource) -> Iterable[Sentence]:
    if not source.labelled:
        return _sentences(source)
    absent, kept = declared_absent(source) or {"-1", "-100"}, []
    for sentence in _sentences(source):
        tags = ["" if label_key(tag) in absent else named(tag, sentence.where, source) for tag in sentence.tags]
        if len(tags) == len(sentence.words) > 0 and all(tags):
            kept.append(sentence._replace(tags=tags))
        else:
            source.note("sentences that lack a tag for each word, left out", sentence.where)
    check_classes([(sentence.where, tag) for sentence in kept for tag in sentence.tags], source)
    return kept
