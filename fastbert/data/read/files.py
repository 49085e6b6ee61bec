"""Finds the user's files and opens them as text."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fastbert.errors import InputError, first_line, require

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


def open_zstandard(path: Path) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": open_zstandard,
}


def find_files(patterns: Sequence[str], output: Path) -> list[Path]:
    """Each file that the names, folders and globs cover, once, in a fixed order. Nothing from `output`."""
    found: dict[Path, Path] = {}
    output = output.resolve()
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        require(matches, f"{pattern}: no such file or folder")
        files = {file.resolve(): file for match in matches for file in files_under(Path(match))}
        files = {real: file for real, file in files.items() if not real.is_relative_to(output)}
        require(files, f"{pattern} holds no files outside the --output folder")
        found |= files
    return list(found.values())


def files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file: save the text to one first")
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from files_under(child)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def extension(path: Path) -> str:
    """In lower case, and from before any compression suffix."""
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as stream:
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


@contextmanager
def open_text(path: Path, encoding: str = "utf-8", advice: str = ENCODING_ADVICE) -> Iterator[IO[str]]:
    """Decompressed, with any line ends read as "\\n". A byte-order mark overrules `encoding`."""
    with open_bytes(path) as stream:
        start = stream.peek(4)
        encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), encoding)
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
