"""The table reader of every command: any source as named columns, a row at a time."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from fastbert.data.settings import TableSettings
from fastbert.errors import InputError, require
from fastbert.tables.read.files import extension, take_sample
from fastbert.tables.read.header import Names, find_header, plain_name, usual_width
from fastbert.tables.read.separated import Cells, read_cells
from fastbert.tables.read.sources import Source
from fastbert.tables.read.structured import arrow_records, json_records

PARQUET, ARROW, JSON = (".parquet", ".pq"), (".arrow", ".feather"), (".jsonl", ".ndjson", ".json")
RECORD_FORMATS = PARQUET + ARROW + JSON
MOST_COLUMNS = 10_000


class Row(NamedTuple):
    number: int
    """From 0, through all the files. Rows that were left out keep their numbers."""
    where: str
    """For messages, after the source's name: "line 7"."""
    cells: list[Any]
    """One for each column, and None where the row has none."""


class Table(NamedTuple):
    names: list[str]
    """Empty strings if there is no header."""
    label_names: dict[int, list[str]]
    """For a column of class numbers, or of lists of them, the names that its schema gives. -1 stands for no label."""
    sample: list[Row]
    """The first rows."""
    rows: Iterator[Row]
    """All rows, the first included. They can be read once."""


class _File(NamedTuple):
    names: list[str]
    label_names: dict[str, list[str]]
    rows: Iterator[tuple[str, list[Any]]]


def read_table(
    source: Source,
    known: Collection[str] = (),
    given: Collection[str] = (),
    *,
    labelled: bool = False,
    plain_text: bool = False,
) -> Table:
    """Column names help to find the header: those `known` from published data, and those `given` by the user.

    A `labelled` table has two columns or more, and a row with too many cells is noted and left out. Otherwise every
    row is owed an answer, so such a row is an error. With `plain_text`, a .txt file is one text a line.
    """

    def read(path: Path, settings: TableSettings, names: Names) -> _File:
        if plain_text and extension(path) == ".txt" and settings.delimiter is None:
            settings = replace(_table_settings(settings), header=bool(settings.header), delimiter="none")
            file = _read_delimited(source, path, replace(settings, quoted=bool(settings.quoted)), names, False)
            return file._replace(names=[name or "text" for name in file.names])
        return _read_file(source, path, extension(path), settings, names, labelled)

    def all_rows() -> Iterator[tuple[str, list[Any]]]:
        yield from first.rows
        for path in source.files[1:]:
            file = read(path, source.settings, Names(known, [*given, *first.names]))
            yield from _aligned(file, first, path, source.files[0])

    def fitting_rows() -> Iterator[Row]:
        for number, (where, cells) in enumerate(all_rows()):
            if not any(cells[width:]):
                yield Row(number, where, cells[:width] + [None] * (width - len(cells)))
                continue
            require(labelled, f"{source.name}, {where}: {_misfit(cells, width)}")
            source.note("rows with too many cells, left out", where)

    if source.memory:
        first = _of_records(source.name, source.memory.read(), source.memory.label_names)
    else:
        first = read(source.files[0], source.settings, Names(known, given))
    width, rows = len(first.names), fitting_rows()
    sample = take_sample(rows, lambda row: _size(row.cells))
    label_names = {n: first.label_names[name] for n, name in enumerate(first.names) if name in first.label_names}
    return Table(first.names, label_names, sample, chain(sample, rows))


def read_column(source: Source, kind: str, column: str) -> Iterator[str]:
    """One column of texts, which every row must have, from memory or from one file that is read as `kind`."""
    settings = source.settings
    if source.memory:
        records = source.memory.read()
    elif kind in JSON:
        records = _with_passages(json_records(source.files[0], settings.encoding))
    elif kind in RECORD_FORMATS:
        records = arrow_records(source.files[0], kind in PARQUET, lambda name: _is_named(name, column)).read()
    else:
        header = not column.isdecimal() if settings.header is None else settings.header
        settings = replace(_table_settings(settings), header=header)
        file = _read_delimited(source, source.files[0], settings, Names((), [column]), labelled=False)
        index = _find_column(file.names, column, source.name)
        for where, cells in file.rows:
            if len(cells) <= index or any(cells[len(file.names) :]):
                raise InputError(f"{source.name}, {where}: {_misfit(cells, len(file.names))}")
            yield cells[index]
        return
    for where, record in records:
        name, value = f"{source.name}, {where}", record
        if isinstance(record, dict) and column in record:
            value = record[column]
        elif isinstance(record, dict | list):
            names, cells = (
                (list(record), list(record.values())) if isinstance(record, dict) else ([""] * len(record), record)
            )
            value = cells[_find_column(names, column, name)]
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


def _is_named(name: str, column: str) -> bool:
    return plain_name(name) == plain_name(column)


def _find_column(names: list[str], column: str, where: str) -> int:
    found = [n for n, name in enumerate(names) if name == column]
    found = found or [n for n, name in enumerate(names) if _is_named(name, column)]
    if not found and column.isdecimal() and 0 < int(column[:9]) <= len(names):
        return int(column) - 1
    count = "several columns" if found else "no column"
    require(len(found) == 1, f"{where}: {count} named {column!r} among {str(names)[:200]}; choose one with --column")
    return found[0]


def _table_settings(settings: TableSettings) -> TableSettings:
    return TableSettings(**{name: getattr(settings, name) for name in TableSettings.__dataclass_fields__})


def _misfit(cells: list[Any], width: int) -> str:
    return f"{len(cells)} cells in a table of {width} columns: put quotes round the text, or see --delimiter"


def _size(value: Any) -> int:
    cells = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return len(cells) + sum(len(cell) for cell in cells if isinstance(cell, str | list | bytes))


def _aligned(file: _File, first: _File, path: Path, first_path: Path) -> Iterator[tuple[str, list[Any]]]:
    """The rows of a later file, with its columns in the order of the first's."""
    require(file.label_names == first.label_names, f"{path} and {first_path} name their classes differently")
    if file.names == first.names or not file.names:
        return file.rows
    columns = {plain_name(name): n for n, name in enumerate(file.names)}
    order = [columns.get(plain_name(name), -1) for name in first.names]
    # JSON may leave out a key that has no value.
    alike = max(order, default=-1) >= 0 if extension(path) in JSON else len(set(order) - {-1}) == len(order) > 0
    require(alike, f"{path} has the columns {str(file.names)[:200]}, but {first_path} has {str(first.names)[:200]}")
    width = len(file.names)
    return (
        (where, [cells[n] if 0 <= n < len(cells) else None for n in order] + cells[width:])
        for where, cells in file.rows
    )


def _read_file(source: Source, path: Path, kind: str, settings: TableSettings, names: Names, labelled: bool) -> _File:
    require(kind not in (".xlsx", ".xls", ".ods"), f"{path} is a workbook: save it as CSV")
    if kind not in RECORD_FORMATS:
        return _read_delimited(source, path, settings, names, labelled)
    label_names: dict[str, list[str]] = {}
    if kind in JSON:
        records = json_records(path, settings.encoding)
    else:
        read, label_names = arrow_records(path, kind in PARQUET, lambda name: True)
        records = read()
    return _of_records(source.name, ((source.locate(path, where), record) for where, record in records), label_names)


def _of_records(name: str, records: Iterator[tuple[str, Any]], label_names: dict[str, list[str]]) -> _File:
    """A record is a dict, a list of cells, or a lone text."""
    records = ((where, record if isinstance(record, dict | list) else {"text": record}) for where, record in records)
    sample = take_sample(records, lambda entry: _size(entry[1]))
    kind = type(sample[0][1]) if sample else dict
    spellings: dict[str, str] = {}
    names = [""] * usual_width([record for _, record in sample]) if kind is list else []
    for _, record in sample:
        if kind is dict and isinstance(record, dict):
            # "Text" in one record and "text" in another are one column. In the same record they are two.
            new = [key for key in record if (known := spellings.get(plain_name(key))) is None or known in record]
            names = list(dict.fromkeys(names + new))
            spellings = {plain_name(key): key for key in names}
            require(len(names) <= MOST_COLUMNS, f"{name} has over {MOST_COLUMNS:,} columns")

    def rows() -> Iterator[tuple[str, list[Any]]]:
        keys = set(names)
        for where, record in chain(sample, records):
            require(isinstance(record, kind), f"{name}, {where}: its form differs from that of the first row")
            if isinstance(record, dict) and not keys.issuperset(record):
                record = {spellings.get(plain_name(key)): value for key, value in record.items()} | record
            yield where, record if isinstance(record, list) else [record.get(key) for key in names]

    return _File(names, label_names, rows())


def _read_delimited(source: Source, path: Path, settings: TableSettings, names: Names, labelled: bool) -> _File:
    def where(line: int) -> str:
        return source.locate(path, f"line {line}")

    def note(what: str, line: int) -> None:
        source.note(what, where(line))

    rest = _without_runs_of_blanks(read_cells(path, settings, names, 1 + labelled, note, source.keeps_spaces))
    sample = take_sample(rest, lambda row: _size(row.cells))
    header = find_header(path, [row.cells for row in sample], names, settings.header, labelled)
    start = 0 if header is None else header + 1
    columns = sample[header].cells if header is not None else [""] * usual_width([c for _, c in sample if any(c)])
    require(len(columns) <= MOST_COLUMNS, f"{path} has over {MOST_COLUMNS:,} columns")
    for title in sample[: header or 0]:
        if any(title.cells):
            note("lines above the header, left out", title.line)

    def rows() -> Iterator[tuple[str, list[Any]]]:
        empty: list[range] = []  # Empty rows count only if a row follows: spreadsheets pad the end with them.
        blank_from = 0
        for line, cells in chain(sample[start:], rest):
            if not cells:
                blank_from = blank_from or line
                continue
            if blank_from and len(columns) == 1:
                empty.append(range(blank_from, line))
            blank_from = 0
            if len(columns) > 1 and not any(cells):
                empty.append(range(empty.pop().start if empty and empty[-1].stop == line else line, line + 1))
                continue
            yield from ((where(number), [""] * len(columns)) for run in empty for number in run)
            empty = []
            if len(columns) > 1 and cells == columns:
                note("repeats of the header, left out", line)
                continue
            if len(cells) < len(columns) and not labelled:
                note("rows with too few cells", line)
            yield where(line), cells
        if empty:
            note("runs of empty rows at the end, left out", empty[0].start)

    return _File(columns, {}, rows())


def _without_runs_of_blanks(rows: Iterator[Cells]) -> Iterator[Cells]:
    """Keeps the first blank line of each run, so that blank lines cannot fill the sample."""
    blank = False
    for row in rows:
        if row.cells or not blank:
            yield row
        blank = not row.cells
