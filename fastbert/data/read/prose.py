"""Finds the text for a corpus, works out each file's format, and reads it as paragraphs."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fastbert.data.read import lines
from fastbert.data.read.files import extension, is_compressed, open_text, read_lines
from fastbert.data.read.lines import BREAK
from fastbert.data.read.sources import Source, find_files, named_paths
from fastbert.data.read.structured import is_json_lines
from fastbert.data.read.table import ARROW, PARQUET, read_column
from fastbert.data.settings import Format, ReadSettings
from fastbert.errors import require
from fastbert.files import user_path

HEAD_CHARACTERS = 1 << 16
ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar", ".xlsx", ".xls", ".ods", ".docx"}
EXTENSIONS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
FILE_NAME = re.compile(r"[!-~]{1,4096}|.{0,4096}(\*|/|\.[a-z][a-z0-9]{1,6})")
LINE_READERS = {
    "text": lines.read_text,
    "wrapped": lines.read_wrapped,
    "gutenberg": lines.read_gutenberg,
    "wikiextractor": lines.read_wikiextractor,
    "wikitext": lines.read_wikitext,
}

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
            self.is_packed = is_compressed(data) or self.layout in ("parquet", "arrow")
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
            paragraphs = paragraphs_of_rows(read_column(source, f".{self.layout}", settings.column))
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


def _is_file_name(item: Any) -> bool:
    return isinstance(item, str) and bool(FILE_NAME.fullmatch(item) or os.path.exists(user_path(item[:4096])))


def file_format(path: Path, settings: ReadSettings) -> Format:
    suffix = extension(path)
    if settings.format in ("parquet", "arrow"):
        return settings.format
    if settings.format == "auto" and suffix in PARQUET + ARROW:
        return "parquet" if suffix in PARQUET else "arrow"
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
    first, *others = filter(None, lines.read_text(head))
    if re.match(r'\{\s*"[^"]*"\s*:', first):
        return "jsonl"
    if lines.WIKIEXTRACTOR_TAG.fullmatch(first) or "</doc>" in others:
        return "wikiextractor"
    if any(line.startswith(" = ") and lines.WIKITEXT_HEADING.fullmatch(line.strip()) for line in head):
        return "wikitext"
    if lines.WIKITEXT_HEADING.fullmatch(first):
        return "wikitext"
    if any((mark := lines.GUTENBERG_MARK.match(line)) and mark[1].upper() == "START" for line in head):
        return "gutenberg"
    return "wrapped" if lines.looks_wrapped(head) else "text"


def cut_long(paragraphs: Iterable[str]) -> Iterator[str]:
    for paragraph in paragraphs:
        if len(paragraph) <= LONGEST_PIECE:
            yield paragraph
        else:
            yield from PIECE.findall(paragraph)


def paragraphs_of_rows(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        row = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        read = lines.read_wrapped if lines.looks_wrapped(row[:100]) else lines.read_text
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
