"""A table's rows as texts with a label: one text, a pair, or a prompt and its choices."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from fastbert.errors import InputError
from fastbert.tables.labelled.columns import SEVERAL_LABELS, Columns
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.read.cells import NO_VALUE, label_key

# As JSON, Python or NumPy prints one. "[a]" is a name.
PRINTED_LIST = re.compile(r"""[\[{](['"].*|[\d.\s]*|.*,.*)[\]}]""", re.DOTALL)


class Texts(NamedTuple):
    where: str
    identity: dict[str, Any]
    texts: list[str]
    label: Any
    """A string, or a list of them where a text may have several."""

    @property
    def content(self) -> tuple[str, ...]:
        """All that the model is shown."""
        return tuple(self.texts)


def literal(cell: Any) -> Any:
    """A list or a record that a table holds as text, as JSON or Python spells it. Anything else stays as it is."""
    if isinstance(cell, str) and (text := cell.strip())[:1] + text[-1:] in ("[]", "{}", "()"):
        # NumPy prints no commas, and Python would join its strings.
        for parse, spelled in ((json.loads, text), (ast.literal_eval, re.sub(r"(?<=['\"])\s+(?=['\"])", ",", text))):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(spelled)
                return list(value) if isinstance(value, tuple | set) else value
        if text[0] != "(" and not re.search("[][{}]", text[1:-1]):
            numbers = re.fullmatch(r"[\d.\s]+", inner := text[1:-1])
            return [number.removesuffix(".") for number in inner.split()] if numbers else inner.split(",")
    return list(cell) if isinstance(cell, tuple | set) else cell


def read_texts(source: TaskSource, choices: bool = False) -> Iterator[Texts]:
    """With no labels to read, every row is kept."""
    columns, known = Columns(source), source.known_labels
    wanted = columns.prompt_and_choices() if choices else columns.texts()
    label = [columns.label(wanted)] if source.labelled else []
    # SWAG's endings all go on from the words in `sent2`.
    opening = columns.first_of([["sent2"]], "--text") if choices and columns.names[wanted[0]] == "sent1" else []
    columns.settle(wanted, label)
    for row in columns.table.rows:
        where, cells = row.where, row.cells
        values = [cells[n] if choices and isinstance(cells[n], list) else [cells[n]] for n in wanted]
        first, *others = [source.text(value, where, spaces=True) for value in chain(*values)] or [""]
        start = source.text(cells[opening[0]], where) if opening else ""
        answer = cells[label[0]] if label else ""
        if isinstance(answer, str) and PRINTED_LIST.fullmatch(answer) and label_key(answer) not in known:
            answer = literal(answer)
        if isinstance(answer, dict) or (isinstance(answer, list) and answer[1:]):
            advice = SEVERAL_LABELS + ". If it is one class, give --label_names" * isinstance(cells[label[0]], str)
            raise InputError(f"{source.name}, {where}: found a list in place of one label: {advice}")
        # Annotation tools write one class as a list of one.
        answer = source.text(next(iter(answer), None) if isinstance(answer, list) else answer, where)
        texts = [first, *(f"{start} {text.strip()}" if start and text else text for text in others)]
        if source.labelled and (NO_VALUE.fullmatch(answer) or not any(texts)):
            source.note(f"rows with no {'label' if any(texts) else 'text'}, left out", where)
            continue
        if not all(texts[:1] if choices else texts):
            source.note("rows with an empty text", where)
        yield Texts(where, columns.identity(row), texts, answer)
