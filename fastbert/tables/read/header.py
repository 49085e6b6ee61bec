"""Finds the row of column names in a CSV or TSV file. Where the first row could be names or data, it asks."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from statistics import multimode

from fastbert.errors import InputError
from fastbert.tables.read.cells import NUMBER, is_missing, is_prose, plain_name

HEADER_WITHIN_ROWS = 20
USUAL_NAME = re.compile(
    "(text|sentence|question|label|tweet|review|comment|message|title|body|content|document|utterance|query|passage"
    "|context|premise|hypothesis|description|answer|target|class|category|sentiment|intent|rating|score|tag|id|idx|index"
    "|文本|句子|内容|评论|标签|类别)(s|text|[12ab])?"
)


def usual_width(widths: Iterable[int]) -> int:
    return max(multimode(widths), default=0)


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
    """Weighs the signs that `top` is unlike the rows below against those that it is like them. None if both or none."""
    below = [row for row in below if row != top]
    columns = [(cell, [row[n] for row in below if row[n:] and row[n]]) for n, cell in enumerate(top) if cell]
    numbered = [cell for cell, _ in columns] == list(map(str, range(len(columns))))
    if numbered and any(values and not any(map(NUMBER.fullmatch, values)) for _, values in columns):
        return True  # pandas numbers the columns that have no names.
    if all(names.is_name(cell) for cell, _ in columns):
        return True
    like = unlike = hint = False
    named = 0
    terse = not any(" " in cell for cell in top if not names.is_name(cell))
    for cell, values in columns:
        is_name = names.is_name(cell)
        recurs = cell.casefold() in map(str.casefold, values) and not (is_name and is_prose(values))
        if recurs or (not is_name and (NUMBER.fullmatch(cell) or _is_wordy(cell))):
            like = True
        if recurs or NUMBER.fullmatch(cell) or is_missing(cell):
            continue
        named += is_name
        numbers = sum(bool(NUMBER.fullmatch(value)) for value in values)
        over_numbers = numbers >= (1 if is_name else 2) and numbers > 0.9 * len(values)
        # Where no value stands alone, one that is new is unlikely to be of their kind.
        over_classes = len(values) >= 20 and min(Counter(values).values()) > 1
        # A name such as "text" is no class if its column does not hold classes.
        over_texts = is_name and (is_prose(values) or (terse and len(set(values)) > max(3, 0.9 * len(values))))
        unlike |= over_numbers or over_texts or names.is_sure(cell) or (over_classes and terse)
        hint |= is_name or over_classes
    if named > 1 and (unlike or (terse and not like)):
        return True
    if like:
        return None if unlike or hint else False
    return True if unlike else None


def find_header(path: Path, rows: list[list[str]], names: Names, header: bool | None, labelled: bool) -> int | None:
    """Which of the first rows, empty ones included, holds the names. Any above it are titles."""
    filled = [number for number, cells in enumerate(rows) if any(cells)]
    if header is False or not filled:
        return None
    width = usual_width(len(rows[number]) for number in filled)

    def is_title(cells: list[str]) -> bool:
        """A title has one cell, at the left. A header may lack a name there, above pandas' index."""
        return sum(map(bool, cells)) < min(width, 2) and bool(cells[0]) and not (cells[1:] and names.score(cells))

    full = [number for number in filled[:HEADER_WITHIN_ROWS] if not is_title(rows[number])]
    top = next((number for number in full if len(rows[number]) >= width or names.score(rows[number]) > 1), filled[0])
    # Lines such as "Exported by,Anna" have cells too, but a gap or a clear header follows them.
    for number in full if names.score(rows[top]) < 2 else []:
        cells = rows[number]
        named = names.score(cells) > 1 and not any(map(NUMBER.fullmatch, cells))
        if number > top and named and _is_header(cells, rows[number + 1 :], names):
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
    # Among labelled rows a title is left out like any row with no label. Elsewhere it would shift every answer.
    if not verdict and not labelled and top > filled[0]:
        raise InputError(
            f"{path}: {str(rows[filled[0]])[:100]} may be a title or data: delete it, or give --header false to keep it"
        )
    return top if verdict else None
