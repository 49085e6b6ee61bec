"""Finds the text for a corpus, works out each file's format, and reads it as paragraphs."""

import html
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NoReturn

from fastbert.data.settings import Format, ReadSettings
from fastbert.errors import InputError, require
from fastbert.files import user_path
from fastbert.tables.read import files
from fastbert.tables.read.cells import find_column
from fastbert.tables.read.files import ARROW, PARQUET, WORKBOOKS, extension, is_compressed, open_text, read_lines
from fastbert.tables.read.sources import NO_DATA, Source, named_paths
from fastbert.tables.read.structured import arrow_records, is_json_lines, json_records
from fastbert.tables.read.table import read_table

HEAD_CHARACTERS = 1 << 16
ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar", ".docx"}
EXTENSIONS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
FILE_NAME = re.compile(r"[!-~]{1,4096}|.{0,4096}(\*|/|\.[a-z][a-z0-9]{1,6})")
BREAK = ""  # Among paragraphs, where a document ends.
LONGEST_PARAGRAPH_IN_LINES = 1000

SENTENCE_END = r"""(?:[.!?]["'”’)\]]*(?=\s|$)|[。！？][”’」』）]*)"""
INNER_SENTENCE_END = re.compile(SENTENCE_END + r"\s*\w")
FINAL_SENTENCE_END = re.compile(SENTENCE_END + "$")
WIKIEXTRACTOR_TAG = re.compile(r"<doc(?: [^\n]*)?>|</doc>", re.IGNORECASE)
LINE_BREAK_TAG = re.compile(r"<br\s*/?>")
WIKITEXT_HEADING = re.compile(r"((?:= )+)(.*?[^=])(?: =)+")
WIKITEXT_JOINER = re.compile(r" @([-,.])@ ")
GUTENBERG_MARK = re.compile(r"\*\*\* ?(START|END) OF TH\w+ PROJECT GUTENBERG", re.IGNORECASE)

# The sentence splitter and the tokenizer both slow down and swell on very long strings.
LONGEST_PIECE = 10_000
PIECE = re.compile(
    "|".join(rf".{{1,{LONGEST_PIECE}}}{end}" for end in ("$", r"(?:[.!?]\s|[。！？])", r"\s", "")), re.DOTALL
)


class Prose:
    """One file of text, or texts in memory."""

    def __init__(self, data: Any, settings: ReadSettings) -> None:
        self.data, self.settings = data, settings
        if isinstance(data, Path):
            status = data.stat()
            self.name, self.layout, self.size = str(data), str(file_format(data, settings)), status.st_size
            self.state: object = (str(data.resolve()), status.st_size, status.st_mtime_ns)
            self.is_packed = is_compressed(data) or self.layout in ("parquet", "arrow", "xlsx")
        else:
            self.data = Source(data, settings, "text")
            self.name, self.layout, self.size = "the given texts", "one document each", 1
            self.state, self.is_packed = self.data.fingerprint(), True

    def paragraphs(self, report: bool = False) -> Iterator[str]:
        """With BREAK before each document. With `report`, what a table's reader noted is logged at the end."""
        settings = self.settings
        source = Source(self.data, settings) if isinstance(self.data, Path) else self.data
        if self.layout in LINE_READERS:
            paragraphs = LINE_READERS[self.layout](read_lines(self.data, settings.encoding))
        else:
            paragraphs = paragraphs_of_rows(read_column(source, self.layout, settings))
        yield BREAK
        yield from cut_long(regroup(paragraphs, settings.documents))
        if report:
            source.report()


def find_prose(data: Any, settings: ReadSettings, output: Path) -> list[Prose]:
    """A list of strings names files if each exists or looks like a name. Otherwise the strings are the texts."""
    names = named_paths(data)
    if not names and isinstance(data, list | tuple) and all(map(_is_file_name, data)):
        require(data, "there is no text: give files, folders, globs or texts")
        names = list(data)
    return [Prose(file, settings) for file in find_files(names, output)] if names else [Prose(data, settings)]


def find_files(patterns: Sequence[str], output: Path) -> list[Path]:
    """Each file that the names, folders and globs cover, once, in a fixed order. Nothing from `output`."""
    found: dict[Path, Path] = {}
    for pattern in patterns:
        own = {file.resolve(): file for match in files.matches(pattern) for file in _prose_files(match)}
        own = {real: file for real, file in own.items() if not real.is_relative_to(output.resolve())}
        require(own, f"{pattern} holds no files outside the --output folder")
        found |= own
    return list(found.values())


def _prose_files(path: Path) -> list[Path]:
    """A data set from the hub comes with a README and the like, which are not its text."""
    found = list(files.files_under(path))
    from_hub = path.is_dir() and any(extension(file) in (".parquet", ".arrow") for file in found)
    return [file for file in found if not (from_hub and NO_DATA.fullmatch(file.name))]


def _is_file_name(item: Any) -> bool:
    return isinstance(item, str) and bool(FILE_NAME.fullmatch(item) or os.path.exists(user_path(item[:4096])))


def file_format(path: Path, settings: ReadSettings) -> Format:
    suffix = extension(path)
    if settings.format in ("parquet", "arrow"):
        return settings.format
    if settings.format == "auto" and suffix in PARQUET + ARROW:
        return "parquet" if suffix in PARQUET else "arrow"
    if suffix in WORKBOOKS:
        return "xlsx"
    require(suffix not in ARCHIVES, f"{path} is an archive: unpack it, or save it as text or CSV")
    with open_text(path, settings.encoding) as text:
        head = text.read(HEAD_CHARACTERS)
    if settings.format != "auto":
        return settings.format
    require(not head.startswith("<mediawiki"), f"{path} is a raw wiki dump: run WikiExtractor on it first")
    if suffix == ".json" and head.strip():
        return "jsonl" if is_json_lines(path, settings.encoding) else "json"
    if not head.strip():
        return "text"
    return EXTENSIONS.get(suffix) or format_of_content(head.lstrip().split("\n"))


def format_of_content(head: list[str]) -> Format:
    first, *others = filter(None, read_text(head))
    if re.match(r'\{\s*"[^"]*"\s*:', first):
        return "jsonl"
    if WIKIEXTRACTOR_TAG.fullmatch(first) or "</doc>" in others:
        return "wikiextractor"
    if any(line.startswith(" = ") and WIKITEXT_HEADING.fullmatch(line.strip()) for line in head):
        return "wikitext"
    if WIKITEXT_HEADING.fullmatch(first):
        return "wikitext"
    if any((mark := GUTENBERG_MARK.match(line)) and mark[1].upper() == "START" for line in head):
        return "gutenberg"
    return "wrapped" if looks_wrapped(head) else "text"


def read_column(source: Source, layout: str, settings: ReadSettings) -> Iterator[str]:
    """One column of texts, which every row must have. Records are read once, and of Parquet that column alone."""

    def refuse(where: str, names: list[str], problem: str) -> NoReturn:
        raise InputError(f"{where}: {problem} among {str(names)[:200]}; choose one with --column")

    column = settings.column
    if source.memory:
        records = source.memory.read()
    elif layout in ("json", "jsonl"):
        records = _with_passages(json_records(source.files[0], settings.encoding))
    elif layout in ("parquet", "arrow"):
        records = arrow_records(source.files[0], layout == "parquet", column).read()
    else:
        header = not column.isdecimal() if settings.header is None else settings.header
        source.settings = replace(settings, header=header)
        names, _, rows = read_table(source, given=[column])
        index = find_column(names, column, partial(refuse, source.name, names))
        for row in rows:
            require(row.cells[index] is not None, f"{source.name}, {row.where}: too few cells for {len(names)} columns")
            yield row.cells[index]
        return
    for where, value in records:
        name = f"{source.name}, {where}"
        if isinstance(value, dict) and column in value:
            value = value[column]
        elif isinstance(value, dict | list):
            names, cells = (list(value), [*value.values()]) if isinstance(value, dict) else ([""] * len(value), value)
            value = cells[find_column(names, column, partial(refuse, name, names))]
        if not isinstance(value, str | None):
            raise InputError(f"{name}: found {type(value).__name__} in place of text; choose another --column")
        # JSON can spell half of a surrogate pair, which is no character.
        yield (value or "").encode(errors="ignore").decode()


def _with_passages(records: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """In SQuAD's layout the texts are the passages."""
    for where, record in records:
        match record:
            case {"paragraphs": [{"context": _}, *_] as passages}:
                yield from ((where, p.get("context") if isinstance(p, dict) else p) for p in passages)
            case _:
                yield where, record


def cut_long(paragraphs: Iterable[str]) -> Iterator[str]:
    for paragraph in paragraphs:
        if len(paragraph) <= LONGEST_PIECE:
            yield paragraph
        else:
            yield from PIECE.findall(paragraph)


def paragraphs_of_rows(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        row = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        read = read_wrapped if looks_wrapped(row[:100]) else read_text
        yield from filter(None, read(row))
        yield BREAK


def regroup(paragraphs: Iterator[str], documents: str | int) -> Iterator[str]:
    """Replaces the format's document boundaries by those that `--documents` asks for."""
    if documents == "auto":
        yield from paragraphs
        return
    if isinstance(documents, int):
        paragraphs = cut_long(paragraphs)  # So that a file of one long line can be divided too.
    size = 1 if documents == "paragraph" else documents
    for number, paragraph in enumerate(filter(None, paragraphs)):
        if isinstance(size, int) and number % size == 0:
            yield BREAK
        yield paragraph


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


LINE_READERS = {
    "text": read_text,
    "wrapped": read_wrapped,
    "gutenberg": read_gutenberg,
    "wikiextractor": read_wikiextractor,
    "wikitext": read_wikitext,
}
