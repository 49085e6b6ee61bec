"""A table's rows as texts with a label: one text, a pair, or a prompt and its choices."""

import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastbert.data.labelled.columns import KNOWN_NAMES, Columns
from fastbert.data.labelled.source import Source
from fastbert.data.labelled.tables import Row, read_table
from fastbert.errors import InputError, require

log = logging.getLogger(__name__)


class Texts(NamedTuple):
    place: str
    texts: list[str]
    label: str


def cell_text(value: Any, source: Source, place: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{source.path}, {place}: found a {type(value).__name__} in place of one text or label")
    # JSON can spell half of a surrogate pair, which is no character.
    return str(value).encode(errors="ignore").decode().strip()


def _announce(source: Source, columns: Columns, texts: list[int], label: list[int]) -> None:
    chosen = {"text": texts, "label": label}
    names = {role: [columns.table.names[n] for n in found] for role, found in chosen.items()}
    source.columns = {role: found for role, found in names.items() if all(found)}
    described = "; ".join(f"{role} in column {columns.describe(found)}" for role, found in chosen.items() if found)
    log.info("%s: %s%s", source.path, described, "" if any(columns.names) else "; no header")


def fits(source: Source, row: Row, width: int) -> bool:
    """Leaving out a row is no option where each must get an answer."""
    if not any(row.cells[width:]):
        return True
    problem = f"{len(row.cells)} cells in a table of {width} columns; put quotes round the text"
    require(source.labelled, f"{source.path}, {row.place}: {problem}")
    source.note("rows with too many cells, left out", row.place)
    return False


def read_texts(source: Source, choices: bool = False) -> Iterator[Texts]:
    table = read_table(source, KNOWN_NAMES)
    source.require_examples(len(table.sample))
    columns = Columns(source, table)
    wanted = columns.prompt_and_choices() if choices else columns.texts()
    label = [columns.label(wanted)] if source.labelled else []
    # SWAG's endings all go on from the words in `sent2`.
    opening = columns.first_of([["sent2"]], "--text") if choices and columns.names[wanted[0]] == "sent1" else []
    _announce(source, columns, wanted, label)
    for row in table.rows:
        if not fits(source, row, len(table.names)):
            continue
        cells = [row.cells[n] for n in wanted]
        cells = [part for cell in cells for part in (cell if choices and isinstance(cell, list) else [cell])]
        texts, (start, answer) = (
            [cell_text(cell, source, row.place) for cell in cells],
            (cell_text(row.cells[n[0]], source, row.place) if n else "" for n in (opening, label)),
        )
        texts[1:] = [f"{start} {text}".strip() if text else "" for text in texts[1:]]
        if source.labelled and not (answer and any(texts)):
            source.note(f"rows with no {'text' if answer else 'label'}, left out", row.place)
        else:
            yield Texts(row.place, texts, answer)
