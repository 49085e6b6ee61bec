"""Splits CSV and TSV files into cells. Where two delimiters or both kinds of quoting fit a file, it asks."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fastbert.errors import InputError
from fastbert.tables.read.files import LONGEST_LINE, extension, read_lines, take_sample
from fastbert.tables.read.header import HEADER_WITHIN_ROWS, Names, usual_width
from fastbert.tables.settings import DELIMITERS, TableSettings

MARKS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma"}
# Punctuation, as opposed to a delimiter: before a space, inside a number, or between words of an unspaced script.
PUNCTUATION = re.compile(r"[,;|] |(?<=\d),(?=\d{3}(?!\d))|(?<=[\u0e00-\uffff])[,;](?=[\u0e00-\uffff])")
DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
CODE_FENCE = re.compile(r"```\w*\s*")  # Around a table that was pasted from Markdown.
# The csv module needs a delimiter even for one column. No text holds this noncharacter.
NO_DELIMITER = "\U0010ffff"


def _parse(
    lines: Iterable[str], delimiter: str, quoted: bool, skips_spaces: bool = True
) -> Iterator[tuple[int, list[str], list[str] | None]]:
    """For each row: its line's number, its lines, and its cells, or None if its quotes are broken."""
    taken: list[str] = []

    def tap() -> Iterator[str]:
        size = 0
        for line in lines:
            size = size + len(line) if taken else 0
            if size > 2 * LONGEST_LINE:
                return  # To the reader, a row without end is a quote that never closes.
            taken.append(line)
            yield line

    csv.field_size_limit(max(LONGEST_LINE, csv.field_size_limit()))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    dialect: dict[str, Any] = {"delimiter": delimiter or NO_DELIMITER, "skipinitialspace": skips_spaces, "strict": True}
    rows, number = csv.reader(tap(), quoting=quoting, **dialect), 1
    while True:
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        yield number, taken.copy(), cells
        number += len(taken)
        taken.clear()


def _sample_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """The rows that are not empty, under the quoting that makes them the more even."""
    quoted, bare = (
        [cells or [] for _, _, cells in _parse(lines, delimiter, quoted) if cells is None or any(map(str.strip, cells))]
        for quoted in (True, False)
    )
    if quoted and not quoted[-1]:
        quoted.pop()  # The sample may end inside a cell.
    return max(quoted, bare, key=_evenness)


def _evenness(rows: list[list[str]]) -> float:
    width = usual_width(map(len, rows))
    return sum(len(row) == width for row in rows) / max(len(rows), 1)


def _find_delimiter(path: Path, lines: list[str], names: Names, fewest_columns: int, header: bool | None) -> str:
    readings = {mark: _sample_rows(lines, mark) for mark in MARKS}
    # Names at the top settle it.
    if header is not False:
        for number in range(HEADER_WITHIN_ROWS):
            heads = {mark: rows[number] for mark, rows in readings.items() if rows[number:]}
            scores = {mark: names.score(cells) for mark, cells in heads.items() if len(cells) > 1}
            best = max(scores, key=scores.__getitem__, default="")
            if best and scores[best] > (number > 0):
                return best
        top = [rows[0] for rows in readings.values() if rows]
        lone = top and all(len(cells) == 1 for cells in top)
        if lone and fewest_columns == 1 and names.score(top[0]):
            return ""
    common = [mark for mark, rows in readings.items() if 2 * sum(len(row) > 1 for row in rows) > len(rows)]
    tight = [mark for mark in common if _is_tight(mark, lines)]
    if "\t" in tight and extension(path) != ".csv":
        return "\t"
    if {";", ","} <= set(tight) and not _is_tight(",", [DECIMAL_COMMA.sub("", line) for line in lines]):
        tight.remove(",")
    found = tight or [mark for mark in common if fewest_columns > 1 or _evenness(readings[mark]) > 0.5]
    found = [mark for mark in found if _evenness(readings[mark]) > 0.9] or found
    if len(found) > 1:
        options = " or ".join(f"--delimiter {MARKS[mark]}" for mark in found)
        raise InputError(f"{path} can be divided into columns in several ways: give {options}")
    if not found or (header and not tight and len(readings[found[0]][0]) == fewest_columns == 1):
        return ""
    doubtful = not tight or _evenness(readings[found[0]]) < 0.7 or extension(path) == ".tsv"
    if doubtful and fewest_columns == 1:
        mark = MARKS[found[0]]
        raise InputError(
            f"{path}: its {mark}s may divide columns or be part of the texts: "
            f"give --delimiter {mark}, or --delimiter none for one text a line"
        )
    return found[0]


def _is_tight(mark: str, lines: list[str]) -> bool:
    """Whether most rows have it where punctuation would not stand."""
    rows = _sample_rows([PUNCTUATION.sub(" ", line.rstrip(" \n")) + "\n" for line in lines], mark)
    return 2 * sum(len(row) > 1 for row in rows) > len(rows)


def _quote_signs(lines: Iterable[str], delimiter: str, width: int) -> Iterator[tuple[str, int]]:
    """What each row with a quote in it says about the file's quoting, and its line."""
    for number, taken, cells in _parse(lines, delimiter, quoted=True):
        if '"' not in taken[0]:
            yield ("no quotes" if taken[0].strip() else "blank"), number
            continue
        pieces = [line.rstrip("\n").split(delimiter or NO_DELIMITER) for line in taken if line.strip()]
        fits_bare = all(len(row) == width for row in pieces)
        if cells is None or (fits_bare and len(cells) != width):
            closed = "".join(taken).count('"') % 2 == 0
            yield ("only bare" if (fits_bare and closed) or delimiter == "\t" else "broken"), number
        elif not fits_bare and len(cells) == width:
            yield "only quoted", number
        else:
            text = "".join(taken)
            inner = [cell for cell in cells if '"' in cell]
            if any('"{}"'.format(cell.replace('"', '""')) not in text for cell in inner):
                yield "like bare", number  # Whatever quotes its cells would have quoted this one.
            else:
                yield ("like quoted" if inner else "either"), number
                if any(f'"{cell}"' in text for cell in cells if "," in cell or "\t" in cell):
                    yield "round a comma", number  # Excel quotes these whatever the delimiter.
            if len(taken) > 1:
                yield "joins lines", number


def _is_quoted(path: Path, encoding: str, delimiter: str, width: int, note: Callable[[str, int], None]) -> bool:
    """Spreadsheets quote cells, and many data sets leave quotes bare. One row may tell, so the whole file is read."""
    standard = delimiter != "\t" and (bool(delimiter) or extension(path) == ".csv")
    signs: Counter[str] = Counter()
    first: dict[str, int] = {}
    for sign, line in _quote_signs(read_lines(path, encoding), delimiter, width):
        if standard and sign in ("only quoted", "broken"):
            return True
        signs[sign] += 1
        first.setdefault(sign, line)
    signs["only bare"] += signs["broken"]
    for_quoted, for_bare = signs["only quoted"] + signs["like quoted"], signs["only bare"] + signs["like bare"]
    if signs["only bare"]:
        # If the file is mostly quoted, reading it so names the broken line.
        return for_bare <= 4 * for_quoted
    every_row = signs["either"] > 2 and signs["no quotes"] <= 1
    if signs["only quoted"] or ((for_quoted or every_row) and not for_bare):
        return True
    if signs["joins lines"] and not (standard and width == 1 and not for_bare):
        if for_bare and not for_quoted and not standard:
            return False
        raise InputError(
            f"{path}, line {first['joins lines']}: a quote may open a cell of several lines, or be part of the text: "
            "give --quoted true or --quoted false"
        )
    if standard or not (for_bare or signs["either"]):
        return True
    if for_bare > for_quoted:
        return False
    quoted = bool(for_quoted or signs["round a comma"] or signs["no quotes"] < min(signs["either"], 2))
    fate = "dropped (--quoted false keeps them)" if quoted else "kept as text (--quoted true drops them)"
    note(f"files with quotes round cells, which were {fate}", first.get("either") or first["like quoted"])
    return quoted


def read_cells(
    path: Path,
    settings: TableSettings,
    names: Names,
    fewest_columns: int,
    note: Callable[[str, int], None],
    keep_spaces: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. A blank line has none."""
    lines = take_sample(filter(str.strip, read_lines(path, settings.encoding)), len)
    given, quoted, encoding, header = settings.delimiter, settings.quoted, settings.encoding, settings.header
    delimiter = DELIMITERS.get(given, given) if given else _find_delimiter(path, lines, names, fewest_columns, header)
    if quoted is None:
        quoted = _is_quoted(path, encoding, delimiter, usual_width(map(len, _sample_rows(lines, delimiter))), note)
    # In `a, "b"` the space is no part of the cell.
    exact = _parse(read_lines(path, encoding), delimiter, quoted, skips_spaces=False)
    skips_spaces = not keep_spaces or (quoted and any(x.startswith(' "') for *_, row in exact for x in row or ()))
    for number, taken, cells in _parse(read_lines(path, encoding), delimiter, quoted, skips_spaces):
        if cells is None:
            raise InputError(
                f"{path}, line {number}: its quotes do not pair up: mend them, or give --quoted false if they are text"
            )
        if not (delimiter and CODE_FENCE.fullmatch(taken[0])):
            yield number, cells if taken[0].strip() or cells[1:] else []
