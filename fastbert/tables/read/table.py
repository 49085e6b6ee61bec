"""The table reader of every command: any source as named columns, a row at a time."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from fastbert.errors import require
from fastbert.tables.read.cells import plain_name
from fastbert.tables.read.files import ARROW, JSON, PARQUET, WORKBOOKS, extension, take_sample
from fastbert.tables.read.header import Names, find_header, usual_width
from fastbert.tables.read.separated import read_cells
from fastbert.tables.read.sources import Source
from fastbert.tables.read.structured import Records, arrow_records, json_records, workbook_cells
from fastbert.tables.settings import TableSettings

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
    label_names: dict[str, list[str]]
    """For a column of class numbers, or of lists of them, the names that its schema gives. -1 stands for no label."""
    rows: Iterator[Any]
    """They can be read once. Each is a Row, or within this module where it stands and its cells."""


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
    settings = TableSettings(**{name: getattr(source.settings, name) for name in TableSettings.__dataclass_fields__})

    def of_json(files: list[Path]) -> Iterator[tuple[str, Any]]:
        return ((source.locate(x, where), row) for x in files for where, row in json_records(x, settings.encoding))

    def read(path: Path, names: Names) -> Table:
        if (kind := extension(path)) in JSON:
            return _of_records(source.name, Records(partial(of_json, paths if only_json else [path]), {}))
        if kind in PARQUET + ARROW:
            table = _of_records(source.name, arrow_records(path, kind in PARQUET))
            return table._replace(rows=((source.locate(path, where), cells) for where, cells in table.rows))
        if plain_text and kind == ".txt" and settings.delimiter is None:
            lines = replace(settings, header=bool(settings.header), delimiter="none", quoted=bool(settings.quoted))
            table = _of_cells(source, path, lines, names, False)
            return table._replace(names=[name or "text" for name in table.names])
        return _of_cells(source, path, settings, names, labelled)

    def rows() -> Iterator[Row]:
        names, width = Names(known, [*given, *first.names]), len(first.names)
        later = (_aligned(source, read(path, names), first, path) for path in paths[1:] if not only_json)
        for number, (where, cells) in enumerate(chain(first.rows, chain.from_iterable(later))):
            if not any(cells[width:]):
                yield Row(number, where, cells[:width] + [None] * (width - len(cells)))
                continue
            advice = "put quotes round the text, or see --delimiter"
            require(labelled, f"{source.name}, {where}: {len(cells)} cells in a table of {width} columns: {advice}")
            source.note("rows with too many cells, left out", where)

    # JSON may leave out a key that has no value, so its shards are read as one file.
    paths, only_json = source.files, all(extension(path) in JSON for path in source.files)
    first = _of_records(source.name, source.memory) if source.memory else read(paths[0], Names(known, given))
    return first._replace(rows=rows())


def _aligned(source: Source, table: Table, first: Table, path: Path) -> Iterator[tuple[str, list[Any]]]:
    """The rows of a later file, with its columns in the order of the first's."""
    require(table.label_names == first.label_names, f"{path} and {source.files[0]} name their classes differently")
    if table.names == first.names or not table.names:
        return table.rows
    columns, width = {plain_name(name): n for n, name in enumerate(table.names)}, len(table.names)
    order = [columns.get(plain_name(name), -1) for name in first.names]
    unlike = f"{path} has the columns {str(table.names)[:200]}, but {source.files[0]} has {str(first.names)[:200]}"
    require(len(set(order) - {-1}) == len(order) > 0, unlike)
    for name in (name for n, name in enumerate(table.names) if name and n not in order):
        source.note("columns that the first file lacks, left out", f"{path.name}, {name!r}")
    return ((where, [row[n] if n < len(row) else None for n in order] + row[width:]) for where, row in table.rows)


def _of_records(name: str, records: Records) -> Table:
    """A record is a dict, a list of cells, or a lone text. Any may bring a new key, so all are read twice."""

    def read() -> Iterator[tuple[str, Any]]:
        return ((where, x if isinstance(x, dict | list) else {"text": x}) for where, x in records.read())

    kind, widths, spellings, columns = None, Counter[int](), dict[str, str](), dict[str, str]()
    for where, record in read():
        require(isinstance(record, kind := kind or type(record)), f"{name}, {where}: its form differs from the first's")
        widths[len(record)] += 1
        for key in [key for key in record if key not in columns] if kind is dict else ():
            # "Text" in one record and "text" in another are one column. In the same record they are two.
            columns[key] = key if (known := spellings.setdefault(plain_name(key), key)) in record else known
            require(len(columns) <= MOST_COLUMNS, f"{name} has over {MOST_COLUMNS:,} columns")
    if kind is list:
        return Table([""] * usual_width(widths.elements()), {}, read())
    names = list(dict.fromkeys(columns.values()))
    spelled = ((where, {columns[key]: value for key, value in x.items()} | x) for where, x in read())
    return Table(names, records.label_names, ((where, list(map(x.get, names))) for where, x in spelled))


def _of_cells(source: Source, path: Path, settings: TableSettings, names: Names, labelled: bool) -> Table:
    def note(what: str, line: int) -> None:
        source.note(what, source.locate(path, f"line {line}"))

    if extension(path) in WORKBOOKS:
        lines = workbook_cells(path, 1 + labelled)
    else:
        lines = read_cells(path, settings, names, 1 + labelled, note, source.keeps_spaces)
    lines = ((n, [x if source.keeps_spaces and x.strip() else x.strip() for x in cells]) for n, cells in lines)
    # Of a run of blank lines only the first is kept, so that they cannot fill the sample.
    rest = (next(run) for _, run in groupby(lines, lambda row: row[1] and row[0]))
    sample = take_sample(rest, lambda row: len(row[1]) + sum(map(len, row[1])))
    header = find_header(path, [cells for _, cells in sample], names, settings.header, labelled)
    columns = [""] * usual_width(len(x) for _, x in sample if any(x)) if header is None else sample[header][1]
    require(len(columns) <= MOST_COLUMNS, f"{path} has over {MOST_COLUMNS:,} columns")
    for line in (line for line, cells in sample[: header or 0] if any(cells)):
        note("lines above the header, left out", line)

    def rows() -> Iterator[tuple[int, list[Any]]]:
        empty: list[range] = []  # Empty rows count only if a row follows: spreadsheets pad the end with them.
        blank_from = 0
        for line, cells in chain(sample[0 if header is None else header + 1 :], rest):
            if not cells:
                blank_from = line
                continue
            if blank_from and len(columns) == 1:
                empty.append(range(blank_from, line))
            blank_from = 0
            if len(columns) > 1 and not any(cells):
                empty.append(range(empty.pop().start if empty and empty[-1].stop == line else line, line + 1))
                continue
            yield from ((number, [""] * len(columns)) for run in empty for number in run)
            empty = []
            if len(columns) > 1 and cells == columns:
                note("repeats of the header, left out", line)
                continue
            if len(cells) < len(columns) and not labelled:
                note("rows with too few cells", line)
            yield line, cells
        if empty:
            note("runs of empty rows at the end, left out", empty[0].start)

    return Table(columns, {}, ((source.locate(path, f"line {line}"), cells) for line, cells in rows()))
