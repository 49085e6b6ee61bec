"""Splits TSV and CSV files into cells, whichever delimiter and quoting they use."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fastbert.data.files import LONGEST_LINE, extension, read_lines
from fastbert.data.labelled.source import Source
from fastbert.errors import InputError

SAMPLE = 200


class Cells(NamedTuple):
    line: int
    cells: list[str]


def split_rows(source: Source, delimiter: str, quoted: bool) -> Iterator[Cells]:
    """The rows that are not empty."""
    csv.field_size_limit(LONGEST_LINE)
    lines = read_lines(source.path, source.settings.encoding)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    line = 1
    try:
        for row in rows:
            if any(cells := [cell.strip() for cell in row]):
                yield Cells(line, cells)
            line = rows.line_num + 1
    except csv.Error as error:
        raise BadQuotes(f"{source.path}, line {line}: {error}; check its quotes") from error


class BadQuotes(InputError):
    pass


def usual_width(rows: list[Cells]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _evenness(source: Source, delimiter: str, quoted: bool) -> float:
    """The share of the first rows that have the usual number of cells, if that is above one."""
    rows: list[Cells] = []
    with suppress(BadQuotes):
        rows.extend(islice(split_rows(source, delimiter, quoted), SAMPLE))
    width = usual_width(rows)
    even = [len(row.cells) == width for row in rows]
    # Titles come above the first full row. A lone name above rows with commas heads a single column.
    return sum(even) / len(even) if width > 1 else 0.0


def find_delimiter(source: Source) -> str:
    evenness = {mark: max(_evenness(source, mark, quoted) for quoted in (True, False)) for mark in "\t;,|"}
    own = "," if extension(source.path) == ".csv" else "\t"
    # Commas and semicolons are common in text, so they must split nearly every row alike.
    if evenness["\t"] > 0.5:
        return "\t"
    best = max(evenness, key=lambda mark: evenness[mark])
    return best if evenness[best] > 0.5 else own


def is_quoted(source: Source, delimiter: str) -> bool:
    """Spreadsheets quote cells, and many data sets leave quotes bare. Only a full pass tells which.

    Read as quoting, a bare quote swallows the rows up to the next one.
    """
    bare = Counter(len(row.cells) for row in split_rows(source, delimiter, quoted=False))
    width = max(bare, key=lambda width: bare[width], default=0)
    try:
        swallowed = (
            "\n" in cell and cell.count(delimiter) >= (width - 1) * cell.count("\n") > 0
            for row in split_rows(source, delimiter, quoted=True)
            for cell in row.cells
        )
        return not sum(swallowed) or (delimiter != "\t" and len(bare) > 1)
    except BadQuotes:
        if delimiter == "\t" or len(bare) == 1:
            return False
        raise


def read_cells(source: Source) -> Iterator[Cells]:
    delimiter = find_delimiter(source)
    return split_rows(source, delimiter, is_quoted(source, delimiter))
