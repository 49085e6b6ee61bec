"""Finds the row of column names in a CSV or TSV file. Where the first row could be names or data, it asks."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from fastbert.errors import InputError

HEADER_WITHIN_ROWS = 20
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
NO_VALUE = re.compile(r"|-+|\?|na|n/a|nan|null|none|#.*", re.IGNORECASE)
USUAL_NAME = re.compile(
    "(text|sentence|question|label|tweet|review|comment|message|title|body|content|document|utterance|query|passage"
    "|context|premise|hypothesis|description|answer|target|class|category|sentiment|intent|rating|score|tag|id|idx|index"
    "|文本|句子|内容|评论|标签|类别)(s|text|[12ab])?"
)


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _is_wordy(cell: str) -> bool:
    unspaced = len(re.findall("[\u0e00-\uffff]", cell[:50])) > 10
    return len(cell) > 40 or len(cell.split()) > 4 or unspaced or cell.endswith(tuple(".!。！？"))


class Names:
    """Words that mark a header: `given` by the user or by training, or `known` from published data sets."""

    def __init__(self, known: Collection[str], given: Collection[str]) -> None:
        self.given = {plain_name(name) for name in given if not name.isdecimal()} - {""}
        self.known = set(map(plain_name, known))

    def is_sure(self, cell: str) -> bool:
        """Other names, such as "question" and "text", are also the names of classes."""
        return plain_name(cell) in self.given or plain_name(cell) in ("label", "labels")

    def is_name(self, cell: str) -> bool:
        name = plain_name(cell)
        return name in self.given or name in self.known or bool(USUAL_NAME.fullmatch(name))

    def score(self, cells: Sequence[str]) -> int:
        """Above 1 for a row that is surely a header, 1 for one that may be, and 0 for one with no sign of it."""
        named = {plain_name(cell) for cell in cells if self.is_name(cell)}
        if any(map(self.is_sure, named)):
            return len(named) + 1
        return len(named) if len(named) > 1 or not any(len(cell.split()) > 2 for cell in cells) else 0


def _is_header(top: list[str], below: list[list[str]], names: Names) -> bool | None:
    """None if the rows do not tell."""
    below = [row for row in below if row != top]
    columns = [(cell, [row[n] for row in below if row[n:] and row[n]]) for n, cell in enumerate(top) if cell]
    recurs = [cell for cell, values in columns if cell.casefold() in map(str.casefold, values)]
    named = [cell for cell in top if names.is_name(cell) and (cell not in recurs or len(top) == 1)]
    if names.score(top) > 1 and (named or all(map(names.is_name, top))):
        return True
    over_numbers = over_classes = False
    for cell, values in columns:
        if not NUMBER.fullmatch(cell) and not NO_VALUE.fullmatch(cell) and cell not in recurs:
            over_numbers |= len(values) > 1 and all(map(NUMBER.fullmatch, values))
            # Where no value stands alone, one that is new is unlikely to be of their kind.
            over_classes |= len(values) >= 20 and min(Counter(values).values()) > 1
    numbered = [cell for cell, _ in columns] == list(map(str, range(len(columns))))
    if numbered and any(values and not any(map(NUMBER.fullmatch, values)) for _, values in columns):
        return True  # pandas numbers the columns that have no names.
    if recurs or any(map(NUMBER.fullmatch, top)):
        return None if named or (over_numbers and not recurs) else False
    if any(map(_is_wordy, top)):
        return None if named or over_numbers or over_classes else False
    if over_numbers or names.score(top) or (over_classes and not any(" " in cell for cell in top)):
        return True
    return None


def find_header(path: Path, rows: list[list[str]], names: Names, header: bool | None) -> int | None:
    """Which of the first rows, empty ones included, holds the names. Any above it are titles."""
    filled = [number for number, cells in enumerate(rows) if any(cells)]
    if header is False or not filled:
        return None
    width = usual_width([rows[number] for number in filled])
    full = [
        number
        for number in filled[:HEADER_WITHIN_ROWS]
        if sum(map(bool, rows[number])) >= min(width, 2) or (len(rows[number]) > 1 and names.score(rows[number]))
    ]
    top = next((number for number in full if len(rows[number]) >= width or names.score(rows[number]) > 1), filled[0])
    # Lines such as "Exported by,Anna" have cells too, but a gap or a clear header follows them.
    for number in full if names.score(rows[top]) < 2 else []:
        if number > top and names.score(rows[number]) > 1 and _is_header(rows[number], rows[number + 1 :], names):
            if header or not any(rows[number - 1]):
                return number
            raise InputError(
                f"{path}: {str(rows[number])[:100]} looks like a header, but has rows above it: "
                "give --header true to leave them out, or --header false to read it as data"
            )
    verdict = header or _is_header(rows[top], [rows[number] for number in filled if number > top], names)
    if verdict is None:
        raise InputError(
            f"{path}: {str(rows[top])[:100]} may be column names or data: give --header true or --header false"
        )
    return top if verdict else None
