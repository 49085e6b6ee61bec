"""Works out a file's format and reads it as paragraphs, with BREAK before each document."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from fastbert.data.read import lines, records
from fastbert.data.read.files import ENCODING_ADVICE, LONGEST_LINE, extension, open_text, read_lines
from fastbert.data.read.lines import BREAK
from fastbert.data.settings import Format, ReadSettings
from fastbert.errors import require

HEAD_CHARACTERS = 1 << 16
ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
EXTENSIONS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
LINE_READERS = {
    "text": lines.read_text,
    "wrapped": lines.read_wrapped,
    "gutenberg": lines.read_gutenberg,
    "wikiextractor": lines.read_wikiextractor,
    "wikitext": lines.read_wikitext,
}
RECORD_READERS = {
    "jsonl": records.read_jsonl,
    "json": records.read_json,
    "parquet": records.read_parquet,
    "csv": records.read_table,
    "tsv": records.read_table,
}

# The sentence splitter and the tokenizer both slow down and swell on very long strings.
LONGEST_PIECE = 10_000
PIECE = re.compile(
    "|".join(rf".{{1,{LONGEST_PIECE}}}{end}" for end in ("$", r"(?:[.!?]\s|[。！？])", r"\s", "")), re.DOTALL
)


def file_format(path: Path, settings: ReadSettings) -> Format:
    if settings.format == "parquet" or (settings.format == "auto" and extension(path) in (".parquet", ".pq")):
        return "parquet"
    require(extension(path) not in ARCHIVES, f"{path} is an archive: unpack it first")
    with open_text(path, settings.encoding) as text:
        head = text.read(HEAD_CHARACTERS)
        if extension(path) == ".json":
            # Only what follows the first line tells JSON Lines from JSON.
            head += text.readline(LONGEST_LINE) + text.read(100)
    # A stray NUL is harmless. Many mean a binary file, or UTF-16 with no byte-order mark.
    require(head.count("\0") <= 1 + len(head) // 100, f"{path} is not {settings.encoding} text: {ENCODING_ADVICE}")
    if settings.format != "auto":
        return settings.format
    require(not head.startswith("<mediawiki"), f"{path} is a raw wiki dump: run WikiExtractor on it first")
    if not head.strip():
        return "text"
    return EXTENSIONS.get(extension(path)) or format_of_content(head.lstrip().split("\n"), extension(path))


def format_of_content(head: list[str], suffix: str) -> Format:
    first, *others = filter(None, lines.read_text(head))
    if re.fullmatch(r'\{\s*".*\}', first) and others:
        return "jsonl"
    if suffix == ".json":
        return "json"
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


def read_paragraphs(path: Path, layout: Format, settings: ReadSettings) -> Iterator[str]:
    if layout in LINE_READERS:
        paragraphs = LINE_READERS[layout](read_lines(path, settings.encoding))
    else:
        paragraphs = paragraphs_of_rows(RECORD_READERS[layout](path, replace(settings, format=layout)))
    yield BREAK
    yield from cut_long(regroup(paragraphs, settings.documents))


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
