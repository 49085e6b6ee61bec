"""Reads TSV, CSV, JSON Lines, JSON, Parquet and plain text as named columns, a row at a time."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from fastbert.data.read.delimited import SAMPLE, Cells, read_cells, usual_width
from fastbert.data.read.files import extension, open_bytes, open_text, read_lines
from fastbert.data.read.records import HEADER_WITHIN_LINES, parse_json
from fastbert.data.read.source import DataSource
from fastbert.errors import InputError, first_line

RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Row(NamedTuple):
    place: str
    cells: list[Any]
    """One for each column, and more if the row is too long."""


class Table(NamedTuple):
    names: list[str]
    """Empty strings if there is no header."""
    sample: list[Row]
    rows: Iterator[Row]


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _table(names: list[str], rows: Iterator[Row]) -> Table:
    sample = list(islice(rows, SAMPLE))
    return Table(names, sample, chain(sample, rows))


def read_table(source: DataSource, known_names: Collection[str]) -> Table:
    """`known_names` help to find the header."""
    kind = extension(source.path)
    if kind in RECORD_FORMATS:
        return _record_table(_parquet_records(source) if kind == ".parquet" else _json_records(source))
    if kind == ".txt" and not source.labelled and not source.settings.text:
        return _table(["text"], _lines(source))
    return _delimited_table(source, known_names)


def _lines(source: DataSource) -> Iterator[Row]:
    """An empty line between texts is an empty text, so that answer n belongs to line n."""
    done = 0
    for number, line in enumerate(read_lines(source.path, source.settings.encoding), 1):
        if line.strip():
            yield from (Row(f"line {empty}", [""]) for empty in range(done + 1, number))
            yield Row(f"line {number}", [line.strip()])
            done = number


def _parse(source: DataSource, text: str, line: int = 1) -> Any:
    try:
        return parse_json(text, source.path, line)
    except InputError as error:
        # That flag is `prepare`'s.
        raise InputError(str(error).removesuffix("; see --format")) from error


def read_json(source: DataSource) -> Any:
    with open_text(source.path, source.settings.encoding) as text:
        return _parse(source, text.read())


def _json_records(source: DataSource) -> Iterator[tuple[str, Any]]:
    lines = ((n, line) for n, line in enumerate(read_lines(source.path, source.settings.encoding), 1) if line.strip())
    for number, line in lines:
        if line.lstrip().startswith("["):
            yield from ((f"record {number}", record) for number, record in enumerate(read_json(source), 1))
            return
        yield f"line {number}", _parse(source, line, number)


def _parquet_records(source: DataSource) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with open_bytes(source.path) as stream:
        try:
            batches = pyarrow.parquet.ParquetFile(stream, pre_buffer=False).iter_batches(batch_size=1024)
            records = chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {source.path} as Parquet: {first_line(error)}") from error


def _record_table(records: Iterator[tuple[str, Any]]) -> Table:
    records = ((place, record if isinstance(record, dict) else {"text": record}) for place, record in records)
    first = list(islice(records, SAMPLE))
    names = list(dict.fromkeys(name for _, record in first for name in record))
    return _table(names, (Row(place, [record.get(name) for name in names]) for place, record in chain(first, records)))


def _looks_like_names(cells: list[str], below: list[Cells]) -> bool:
    """Names are short, are no numbers, and do not come again in their columns."""
    others = [row.cells for row in below if row.cells != cells]
    again = any(name and name == cell for row in others for name, cell in zip(cells, row, strict=False))
    wordy = any(len(cell.split()) > 4 or len(cell) > 40 or cell.endswith(tuple(".!。！？")) for cell in cells)
    return not again and not wordy and not any(map(NUMBER.fullmatch, cells))


def _find_start(source: DataSource, first: list[Cells], width: int, known_names: Collection[str]) -> tuple[int, bool]:
    """How many rows are titles, and whether the next is a header."""
    header, given = source.settings.header, chain(source.settings.text, [source.label or ""], *source.columns.values())
    known = {*known_names, *map(plain_name, given)} - {""}
    full = [number for number, row in enumerate(first) if sum(map(bool, row.cells)) >= min(width, 2)]
    for number in full[:HEADER_WITHIN_LINES] if header is not False else []:
        cells = first[number].cells
        named = [plain_name(cell) in known and not cell.isdigit() for cell in cells]
        if sum(named) > 1 or (any(named) and _looks_like_names(cells, first[number + 1 :])):
            return number, True
    start = next((number for number in full if len(first[number].cells) >= width), 0)
    if header is None:
        header = width > 1 and _looks_like_names(first[start].cells, first[start + 1 :])
    return start if header else 0, header


def _delimited_table(source: DataSource, known_names: Collection[str]) -> Table:
    rest = read_cells(source)
    first = list(islice(rest, SAMPLE))
    source.require_examples(len(first))
    width = usual_width(Counter(len(row.cells) for row in first))
    start, has_header = _find_start(source, first, width, known_names)
    names = first[start].cells if has_header else [""] * width
    for title in first[:start]:
        source.note("lines above the header, left out", f"line {title.line}")

    def rows() -> Iterator[Row]:
        for line, cells in chain(first[start + has_header :], rest):
            if cells == names:
                source.note("repeats of the header, left out", f"line {line}")
            else:
                yield Row(f"line {line}", cells + [""] * (len(names) - len(cells)))

    return _table(names, rows())
