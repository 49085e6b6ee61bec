"""Finds the user's files and opens them as text."""

import codecs
import glob
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from xopen import xopen

from fastbert.errors import InputError, first_line, require
from fastbert.files import user_path
from fastbert.iterators import chunks

LONGEST_LINE = 20_000_000
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
ENCODING_ADVICE = "name its encoding with --encoding (such as gbk, big5 or cp1252), or leave it out"
DECOMPRESSORS = (".gz", ".bz2", ".xz", ".zst")
PARQUET, ARROW, JSON = (".parquet", ".pq"), (".arrow", ".feather"), (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SAMPLE_ROWS = 200
# `datasets` writes these beside its data. The caches hold other versions of the same rows.
DATASETS_FILE = re.compile(r"state\.json|dataset_(dict|info)\.json|cache-.*\.arrow")
DECOMPRESSOR_MODULE = re.compile("zlib|zstd|lzma|isal|igzip")
T = TypeVar("T")


def matches(pattern: str) -> list[Path]:
    """The file or folder of that name, or else what it matches as a glob."""
    path = user_path(pattern)
    found = [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)), key=str)
    hint = " (in Python, give texts as a list)" if " " in pattern and "/" not in pattern else ""
    require(pattern and found, f"{pattern}: no such file or folder{hint}")
    return found


def files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file: save the text to one first")
        yield path
        return
    saved_by_datasets = (path / "dataset_info.json").is_file() or (path / "dataset_dict.json").is_file()
    for child in sorted(path.iterdir()):
        if not child.name.startswith(".") and not (saved_by_datasets and DATASETS_FILE.fullmatch(child.name)):
            yield from files_under(child)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def extension(path: Path) -> str:
    """In lower case, and from before any compression suffix."""
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


def take_sample(items: Iterator[T], size: Callable[[T], int]) -> list[T]:
    """The first items: fewer of them, if they are huge."""
    return next(chunks(items, size, LONGEST_LINE, SAMPLE_ROWS), [])


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with xopen(path, "rb", threads=0) as stream:
            yield stream
    except Exception as error:
        # Each decompressor has an error class of its own.
        if not isinstance(error, OSError | EOFError) and not DECOMPRESSOR_MODULE.search(type(error).__module__):
            raise
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


@contextmanager
def open_text(path: Path, encoding: str = "utf-8", advice: str = ENCODING_ADVICE) -> Iterator[IO[str]]:
    """Decompressed, with any line ends read as "\\n". A byte-order mark overrules `encoding`."""
    with open_bytes(path) as stream:
        start = stream.peek(4)
        encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), encoding)
        # A stray NUL is harmless. Many mean a binary file, or UTF-16 with no byte-order mark.
        wide = "\0".encode(encoding).endswith(b"\0\0")
        require(wide or start.count(0) <= 1 + len(start) // 100, f"{path} is not {encoding} text: {advice}")
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text: {advice}") from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise InputError(f"{path}, line {number}: over {LONGEST_LINE:,} characters; add line breaks")
            # Files joined with `cat` keep their byte-order marks.
            yield line.removeprefix("\ufeff")
