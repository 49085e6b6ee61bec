"""A table's rows as texts with a label: one text, a pair, or a prompt and its choices."""

import logging
import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from fastbert.data.labelled.columns import KNOWN_NAMES, Columns
from fastbert.data.read.source import DataSource
from fastbert.data.read.tables import Row, read_table
from fastbert.errors import InputError, require

# What pandas and spreadsheets write where a value is missing.
NO_VALUE = re.compile(r"|nan|NaN|#N/A|#[A-Z/0]+[!?]")
log = logging.getLogger(__name__)


class Texts(NamedTuple):
    place: str
    texts: list[str]
    label: str


def cell_text(value: Any, source: DataSource, place: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{source.path}, {place}: found a {type(value).__name__} in place of one text or label")
    # JSON can spell half of a surrogate pair, which is no character.
    return str(value).encode(errors="ignore").decode().strip()


def _announce(source: DataSource, columns: Columns, texts: list[int], label: list[int]) -> None:
    chosen = {"text": texts, "label": label}
    names = {role: [columns.table.names[n] for n in found] for role, found in chosen.items()}
    source.columns = {role: found for role, found in names.items() if all(found)}
    described = "; ".join(f"{role} in column {columns.describe(found)}" for role, found in chosen.items() if found)
    log.info("%s: %s%s", source.path, described, "" if any(columns.names) else "; no header")


def fits(source: DataSource, row: Row, width: int) -> bool:
    """Leaving out a row is no option where each must get an answer."""
    if not any(row.cells[width:]):
        return True
    problem = f"{len(row.cells)} cells in a table of {width} columns; put quotes round the text"
    require(source.labelled, f"{source.path}, {row.place}: {problem}")
    source.note("rows with too many cells, left out", row.place)
    return False


def read_texts(source: DataSource, choices: bool = False) -> Iterator[Texts]:
    table = read_table(source, KNOWN_NAMES)
    source.require_examples(len(table.sample))
    columns = Columns(source, table)
    wanted = columns.prompt_and_choices() if choices else columns.texts()
    label = [columns.label(wanted)] if source.labelled else []
    # SWAG's endings all go on from the words in `sent2`.
    opening = columns.first_of([["sent2"]], "--text") if choices and columns.names[wanted[0]] == "sent1" else []
    _announce(source, columns, wanted, label)
    for place, cells in (row for row in table.rows if fits(source, row, len(table.names))):
        values = [cells[n] if choices and isinstance(cells[n], list) else [cells[n]] for n in wanted]
        first, *others = [cell_text(value, source, place) for value in chain(*values)] or [""]
        start, answer = (cell_text(cells[found[0]], source, place) if found else "" for found in (opening, label))
        texts = [first, *(f"{start} {text}".strip() if text else "" for text in others)]
        if source.labelled and (NO_VALUE.fullmatch(answer) or not any(texts)):
            source.note(f"rows with no {'label' if any(texts) else 'text'}, left out", place)
            continue
        if not choices and not all(texts):
            source.note("rows with an empty text", place)
        yield Texts(place, texts, answer)
