"""Readers of formats that hold one document a row. Each yields the rows' texts."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fastbert.data.read.files import LONGEST_LINE, open_bytes, open_text, read_lines
from fastbert.data.settings import ReadSettings
from fastbert.errors import InputError, first_line, require

LARGEST_JSON = 100_000_000
HEADER_WITHIN_LINES = 20


def same_name(name: str, column: str) -> bool:
    return name.strip().casefold() == column.strip().casefold()


def find_column(names: Iterable[str], column: str, place: object) -> str:
    names = list(names)
    matches = [column] if column in names else [name for name in names if same_name(name, column)]
    if len(matches) != 1 or names.count(matches[0]) > 1:
        count = "several columns" if matches else "no column"
        raise InputError(f"{place}: {count} named {column!r} among {str(names)[:200]}; choose one with --column")
    return matches[0]


def checked_text(value: Any, place: object) -> str:
    if not isinstance(value, str | None):
        raise InputError(f"{place}: found {type(value).__name__} in place of text; choose another --column")
    return value or ""


def parse_json(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {line + error.lineno - 1}: not JSON ({error.msg}); see --format") from error


def record_text(record: Any, column: str, place: str) -> str:
    value = record[find_column(record, column, place)] if isinstance(record, dict) else record
    # JSON can spell half of a surrogate pair, which is no character.
    return checked_text(value, place).encode(errors="ignore").decode()


def read_jsonl(path: Path, settings: ReadSettings) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, settings.encoding), 1):
        if line.strip():
            yield record_text(parse_json(line, path, number), settings.column, f"{path}, line {number}")


def read_json(path: Path, settings: ReadSettings) -> Iterator[str]:
    """A list of records, one record, or the passages of a file in SQuAD's layout."""
    with open_text(path, settings.encoding) as stream:
        text = stream.read(LARGEST_JSON + 1)
    require(len(text) <= LARGEST_JSON, f"{path} is over {LARGEST_JSON:,} characters: save it as JSON Lines")
    content = parse_json(text, path)
    records = content.get("data", content) if isinstance(content, dict) else content
    for number, record in enumerate(records if isinstance(records, list) else [content], 1):
        place = f"{path}, record {number}"
        match record:
            case {"paragraphs": [{"context": _}, *_] as passages}:
                yield from (record_text(passage, "context", place) for passage in passages)
            case _:
                yield record_text(record, settings.column, place)


def read_parquet(path: Path, settings: ReadSettings) -> Iterator[str]:
    import pyarrow.parquet

    with open_bytes(path) as stream:
        try:
            seekable = stream if stream.seekable() else io.BytesIO(stream.read())
            table = pyarrow.parquet.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
            column = find_column(table.schema_arrow.names, settings.column, path)
            for batch in table.iter_batches(batch_size=64, columns=[column], use_threads=False):
                yield from (checked_text(value, path) for value in batch[column].to_pylist())
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {path} as Parquet: {first_line(error)}") from error


def read_table(path: Path, settings: ReadSettings) -> Iterator[str]:
    csv.field_size_limit(LONGEST_LINE)
    header_line, delimiter = find_header(path, settings)
    quoted = True
    if delimiter == "\t":
        # Spreadsheets quote tab-separated fields; many data sets leave quotes bare. Only a full pass tells which.
        try:
            for _ in table_texts(path, settings, header_line, delimiter, quoted):
                pass
        except InputError:
            quoted = False
    return table_texts(path, settings, header_line, delimiter, quoted)


def find_header(path: Path, settings: ReadSettings) -> tuple[int, str]:
    """The number of lines above the one that names the text column, and the delimiter that it uses."""
    lines = list(islice(read_lines(path, settings.encoding), HEADER_WITHIN_LINES))
    delimiters = "\t,;|" if settings.format == "tsv" else ",;\t|"
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if any(same_name(name, settings.column) for name in names):
                return number, delimiter
    header = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(f"{path}: no column named {settings.column!r} in {header[:200]!r}; choose one with --column")


def table_texts(path: Path, settings: ReadSettings, header_line: int, delimiter: str, quoted: bool) -> Iterator[str]:
    lines = islice(read_lines(path, settings.encoding), header_line, None)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    try:
        names = next(rows)
        column = names.index(find_column(names, settings.column, path))
        for row in rows:
            if not any(map(str.strip, row)):
                continue
            if len(row) <= column or any(row[len(names) :]):
                raise csv.Error(f"{len(row)} fields under a header of {len(names)}")
            yield row[column]
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + rows.line_num}: {error}; check its quotes") from error
