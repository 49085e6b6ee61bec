"""Reads data whose values come with their types: JSON, Parquet, Arrow, and Python's own objects."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from fastbert.errors import InputError, first_line, require
from fastbert.tables.read.cells import plain_name
from fastbert.tables.read.files import extension, open_bytes, open_text, read_lines

LARGEST_JSON = 250_000_000
MOST_JSON_VALUES = 25_000_000
BATCH_ROWS = 256


class Records(NamedTuple):
    read: Callable[[], Iterator[tuple[str, Any]]]
    """Gives where each record stands, and the record: a dict, a list of cells, or a lone value."""
    label_names: dict[str, list[str]]


def _numbered(word: str, records: Iterable[Any], first: int = 1) -> Iterator[tuple[str, Any]]:
    return ((f"{word} {number}", record) for number, record in enumerate(records, first))


def _parse_json(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {line + error.lineno - 1}: not JSON ({error.msg})") from error
    except RecursionError:
        raise InputError(f"{path}, line {line}: its JSON is nested too deeply") from None
    except ValueError:
        raise InputError(f"{path}, line {line}: a number has too many digits; put it in quotes") from None


def read_json(path: Path, encoding: str) -> Any:
    """A file that is one JSON value. It is parsed whole, hence the limits."""
    with open_text(path, encoding) as stream:
        text = stream.read(LARGEST_JSON + 1)
    require(len(text) <= LARGEST_JSON, f"{path} is over {LARGEST_JSON:,} characters: save it as JSON Lines")
    values = sum(map(text.count, "[{,"))
    require(values <= MOST_JSON_VALUES, f"{path} has over {MOST_JSON_VALUES:,} values: save it as JSON Lines")
    return _parse_json(text, path)


def is_json_lines(path: Path, encoding: str) -> bool:
    """Whether the first line is a whole value and more follows. Data sets use .json and .jsonl for either layout."""
    with open_text(path, encoding) as stream:
        first, _, rest = stream.read(1 << 22).lstrip().partition("\n")
    if extension(path) != ".json" and not first.startswith("[") and first.strip() != "{":
        return True
    try:
        _parse_json(first, path)
    except InputError:
        return False
    return bool(rest.strip())


def json_records(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    if is_json_lines(path, encoding):
        lines = enumerate(read_lines(path, encoding), 1)
        return ((f"line {number}", _parse_json(line, path, number)) for number, line in lines if line.strip())
    match content := read_json(path, encoding):
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            records = [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case list(records) | {"data": list(records)}:
            pass
        case dict() if content and all(isinstance(column, dict) for column in content.values()):
            # pandas' default layout: each column maps the index to a value.
            index = dict.fromkeys(key for column in content.values() for key in column)
            return _numbered("record", ({name: column.get(key) for name, column in content.items()} for key in index))
        case _:
            records = [content]
    return _numbered("record", records)


def workbook_cells(path: Path, fewest_columns: int) -> Iterator[tuple[int, list[str]]]:
    """Each row of the one sheet that is wide enough, with its number."""
    try:
        with open_bytes(path) as stream, CalamineWorkbook.from_filelike(stream) as book:
            shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            sheets = [x for name in shown if (x := book.get_sheet_by_name(name, load_merged_cells=False)).start]
            sheets = [sheet for sheet in sheets if sheet.width >= fewest_columns] or sheets
    except CalamineError as error:
        raise InputError(f"cannot read {path} as a workbook: {first_line(error)}") from error
    require(len(sheets) < 2, f"{path} has several sheets, {[x.name for x in sheets]}: save one in a file of its own")
    for line, row in (entry for x in sheets if x.start for entry in enumerate(x.to_python(), x.start[0] + 1)):
        yield line, [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]


def _label_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores classes as numbers, and their names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return {}
    found = {}
    for column, feature in features:
        match feature:
            case {"names": list(names)} | {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                found[column] = list(map(str, names))
    return found


def arrow_records(path: Path, parquet: bool, only: str | None = None) -> Records:
    """Of all columns, unless one has the name `only`."""
    import pyarrow.ipc
    import pyarrow.parquet

    def columns(schema: Any) -> list[str]:
        return _distinct([x for x in schema.names if only and plain_name(x) == plain_name(only)] or schema.names, path)

    @contextmanager
    def opened() -> Iterator[tuple[Any, Iterable[Any]]]:
        with open_bytes(path) as stream:
            try:
                if parquet:
                    seekable = stream if stream.seekable() else io.BytesIO(stream.read())
                    file = pyarrow.parquet.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
                    schema = file.schema_arrow
                    yield schema, file.iter_batches(BATCH_ROWS, columns=columns(schema), use_threads=False)
                elif stream.peek(6).startswith(b"ARROW1"):
                    file = pyarrow.ipc.open_file(stream)
                    yield file.schema, map(file.get_batch, range(file.num_record_batches))
                else:
                    file = pyarrow.ipc.open_stream(stream)
                    yield file.schema, file
            except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
                kind = "Parquet" if parquet else "Arrow"
                raise InputError(f"cannot read {path} as {kind}: {first_line(error)}") from error

    def read() -> Iterator[tuple[str, Any]]:
        with opened() as (schema, batches):
            yield from _numbered("row", _arrow_rows(batch.select(columns(schema)) for batch in batches))

    with opened() as (schema, _):
        return Records(read, _label_names(schema))


def _arrow_rows(tables: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (row for x in tables for n in range(0, x.num_rows, BATCH_ROWS) for row in x.slice(n, BATCH_ROWS).to_pylist())


def _distinct(names: list[str], source: object) -> list[str]:
    require(len(set(names)) == len(names), f"{source}: several columns have one name, among {str(names)[:200]}")
    return names


def _plain(value: Any) -> Any:
    """As JSON would hold it: with no NumPy types or tuples, and None for a missing value."""
    if isinstance(value, np.floating):
        value = float(str(value))  # Widening float32's 0.1 would add digits.
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _plain(value._asdict()) if hasattr(value, "_asdict") else list(map(_plain, value))
    missing = type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    return None if missing else value


def memory_records(data: Any, flag: str) -> Records:
    """Tables are known by their methods, so that neither pandas nor `datasets` is imported."""
    if hasattr(data, "to_arrow"):  # Polars
        data = data.to_arrow()
    schema = getattr(getattr(data, "features", None), "arrow_schema", None) or getattr(data, "schema", None)

    def records(rows: Callable[[], Iterable[Any]]) -> Records:
        return Records(lambda: _numbered("index", map(_plain, rows()), 0), _label_names(schema))

    if hasattr(data, "itertuples"):  # pandas
        if list(data.columns) == list(range(len(data.columns))):
            return records(lambda: data.itertuples(index=False, name=None))
        names = _distinct(list(map(str, data.columns)), flag)
        return records(lambda: (dict(zip(names, row, strict=True)) for row in data.itertuples(index=False, name=None)))
    if hasattr(data, "with_format") and hasattr(data, "num_rows"):  # datasets
        if data.format["type"] == "custom":
            # Its transform makes the rows. Where that changes the classes' numbers, their names no longer hold.
            rows, stored, named = list(map(_plain, data)), data.with_format(None), _label_names(schema)
            kept = {x: named[x] for x in named if list(stored[x]) == [row.get(x) for row in rows]}
            return Records(lambda: _numbered("index", rows, 0), kept)
        return records(lambda: _arrow_rows(data.with_format("arrow").iter(BATCH_ROWS)))
    if hasattr(data, "to_pylist") and hasattr(data, "num_rows"):  # Arrow
        _distinct(data.schema.names, flag)
        return records(lambda: _arrow_rows([data]))
    if isinstance(data, Mapping):
        columns = [_listed(column, f"{flag}[{name!r}]") for name, column in data.items()]
        require(len(set(map(len, columns))) < 2, f"{flag}: its columns differ in length")
        return records(lambda: (dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True)))
    rows = _listed(data, flag)
    return records(lambda: rows)


def _listed(values: Any, name: str) -> list[Any]:
    """A list can be read twice, which a generator cannot."""
    ordered = isinstance(values, Iterable) and not isinstance(values, str | bytes | Set | Mapping)
    require(ordered, f"{name} must be a list or a table, not {type(values).__name__}")
    return values.to_pylist() if hasattr(values, "to_pylist") else list(values)
