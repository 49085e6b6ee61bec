"""Splits TSV and CSV files into cells, whichever delimiter and quoting they use."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fastbert.data.read.files import LONGEST_LINE, extension, read_lines
from fastbert.data.read.source import DataSource
from fastbert.errors import InputError

SAMPLE = 200


class Cells(NamedTuple):
    line: int
    cells: list[str]


class BadQuotes(InputError):
    pass


def _all_rows(source: DataSource, delimiter: str, quoted: bool) -> Iterator[Cells]:
    csv.field_size_limit(LONGEST_LINE)
    lines = read_lines(source.path, source.settings.encoding)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    line = 1
    try:
        for row in rows:
            yield Cells(line, [cell.strip() for cell in row])
            line = rows.line_num + 1
    except csv.Error as error:
        raise BadQuotes(f"{source.path}, line {line}: {error}; check its quotes") from error


def _widths(source: DataSource, delimiter: str, quoted: bool) -> Iterator[int]:
    return (len(cells) for _, cells in _all_rows(source, delimiter, quoted) if any(cells))


def usual_width(widths: Counter[int]) -> int:
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _uneven(widths: Counter[int]) -> int:
    return widths.total() - widths[usual_width(widths)]


def _evenness(source: DataSource, delimiter: str, quoted: bool) -> float:
    """The share of the first rows that have the usual number of cells, if that is above one."""
    widths: Counter[int] = Counter()
    with suppress(BadQuotes):
        widths.update(islice(_widths(source, delimiter, quoted), SAMPLE))
    return 1 - _uneven(widths) / widths.total() if usual_width(widths) > 1 else 0.0


def _find_delimiter(source: DataSource) -> str:
    """Commas and semicolons are common in text, so they must split most rows alike, and tabs come first."""
    evenness = {mark: max(_evenness(source, mark, quoted) for quoted in (True, False)) for mark in "\t;,|"}
    lone_column = next(read_lines(source.path, source.settings.encoding), "").strip().lower() in ("text", "sentence")
    if lone_column or evenness["\t"] > 0.5:
        return "\t"
    best = max(evenness, key=lambda mark: evenness[mark])
    return best if evenness[best] > 0.5 else "," if extension(source.path) == ".csv" else "\t"


def _is_quoted(source: DataSource, delimiter: str) -> bool:
    """Spreadsheets quote cells, and many data sets leave quotes bare. Only a full pass tells which."""
    bare = Counter(_widths(source, delimiter, quoted=False))
    try:
        quoted = Counter(_widths(source, delimiter, quoted=True))
    except BadQuotes:
        if delimiter == "\t" or len(bare) == 1:
            return False
        raise
    # Read as quoting, a bare quote swallows the rows up to the next one. A cell with line breaks is no whole rows.
    swallows = quoted.total() < bare.total() and _uneven(bare) <= _uneven(quoted)
    return not (swallows and delimiter == "\t" and (usual_width(bare) > 1 or extension(source.path) != ".csv"))


def read_cells(source: DataSource) -> Iterator[Cells]:
    """The rows that are not empty."""
    delimiter = _find_delimiter(source)
    for row in _all_rows(source, delimiter, _is_quoted(source, delimiter)):
        if any(row.cells):
            yield row
        elif not source.labelled:
            source.note("empty rows, which get no answer", f"line {row.line}")
