"""A prompt with its choices, and a label that gives the right one by its number, its letter or its text."""

from collections.abc import Iterable, Iterator, Sequence
from string import ascii_lowercase
from typing import get_args

from fastbert.errors import InputError, require
from fastbert.tables.labelled.labels import declared_absent
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts, read_texts
from fastbert.tables.read.cells import PLACEHOLDERS, label_key
from fastbert.tables.settings import ChoiceLabel

OTHER_NUMBERING = {"from_0": "from_1", "from_1": "from_0"}


def read_choices(source: TaskSource) -> Iterable[Texts]:
    """Each label becomes a number from 0."""
    return _numbered(source, list(_offered(source))) if source.labelled else _offered(source)


def _offered(source: TaskSource) -> Iterator[Texts]:
    """Empty cells at the end of a row are no choices."""
    for row in read_texts(source, choices=True):
        last = max((number for number, text in enumerate(row.texts) if text), default=0)
        if last < 2:
            require(source.labelled, f"{source.name}, {row.where}: a prompt needs two or more choices")
            source.note("rows with fewer than two choices, left out", row.where)
        else:
            yield row._replace(texts=row.texts[: last + 1])


def _choice(row: Texts, way: str) -> int | None:
    """The choice that the label gives, if it is read that way."""
    choices, label = row.texts[1:], row.label
    if way == "text" and label in choices:
        return choices.index(label)
    if way in OTHER_NUMBERING:
        marks = [str(number + (way == "from_1")) for number in range(len(choices))]
    else:
        marks = list(ascii_lowercase[: len(choices)] if way == "letter" else map(label_key, choices))
    return marks.index(label_key(label)) if label_key(label) in marks else None


def _find_way(source: TaskSource, rows: Sequence[Texts]) -> str:
    """One for the whole file, since a choice's text can itself be a number or a letter."""
    readings = {way: [_choice(row, way) for row in rows] for way in get_args(ChoiceLabel)}
    misses = {way: found.count(None) for way, found in readings.items()}
    best = [way for way in readings if misses[way] == min(misses.values())]
    trained = source.options.choice_label
    if trained and (trained in best or (trained in OTHER_NUMBERING and set(best) <= OTHER_NUMBERING.keys())):
        best = [trained]
    way = best[0]
    if way in OTHER_NUMBERING:
        # One label that fits only the other numbering puts every label in doubt.
        for row, found, other in zip(rows, readings[way], readings[OTHER_NUMBERING[way]], strict=True):
            others = "training's" if way == trained else "other rows'"
            require(
                found is not None or other is None,
                f"{source.name}, {row.where}: the label {row.label} is none of the choices, as {others} labels count "
                f"{way.replace('_', ' ')}: mend it, or give --choice_label from_0 or from_1",
            )
    if rivals := [other for other in best if readings[other] != readings[way]]:
        raise InputError(f"{source.name}: its labels fit two readings: give --choice_label {way} or {rivals[0]}")
    return way


def _numbered(source: TaskSource, rows: Sequence[Texts]) -> Iterator[Texts]:
    absent = declared_absent(source)
    usable = [row for row in rows if label_key(row.label) not in absent]
    way = source.settings.choice_label or _find_way(source, usable)
    source.remember(choice_label=way)
    for row in rows:
        key = label_key(row.label)
        if key not in absent and (found := _choice(row, way)) is not None:
            yield row._replace(label=str(found))
        elif key in absent or key in PLACEHOLDERS:
            source.note("rows with no label, left out", row.where)
        else:
            source.note("rows whose label is none of their choices, left out", row.where)
