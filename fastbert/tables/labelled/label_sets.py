"""Texts with any number of labels: as lists, as joined strings, as 0/1 vectors, or with a column for each label."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

from fastbert.errors import InputError, require
from fastbert.tables.labelled.columns import FLAGS, LABELS, Columns
from fastbert.tables.labelled.labels import SEPARATORS, check_classes, declared_absent, named, split_labels
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts, literal, read_texts
from fastbert.tables.read.cells import NO_VALUE, PLACEHOLDERS, is_missing, label_key
from fastbert.tables.read.table import Row

# These also stand inside names, so they separate only where that leaves fewer labels.
WEAK_SEPARATORS = " /+#"
SET_NAMES = [*LABELS, "tags", "categories", "classes", "topics"]
# A row's labels, or None where they are not known.
Labels = list[str] | None


def read_label_sets(source: TaskSource) -> Iterator[Texts]:
    """Each record's label is a list."""
    if not source.labelled:
        yield from read_texts(source)
        return
    columns = Columns(source)
    rows, texts = columns.held, columns.texts()
    wanted = _label_columns(columns, texts)
    columns.settle(texts, wanted)
    absent = declared_absent(source) or PLACEHOLDERS - source.known_labels
    cells = [[row.cells[n] for n in wanted] for row in rows]
    sets: Iterable[Labels]
    if len(wanted) > 1:
        names = [source.text(columns.table.names[n], "the header") for n in wanted]
        sets = _from_flags(source, rows, cells, names if all(names) else None, absent)
    else:
        sets = _from_cells(source, rows, [cell for [cell] in cells], absent)
    for row, labels in zip(rows, sets, strict=True):
        own = [source.text(row.cells[n], row.where, spaces=True) for n in texts]
        if labels is None or not any(own):
            source.note(f"rows {'whose labels are missing' if any(own) else 'with no text'}, left out", row.where)
            continue
        if not labels:
            source.note("rows to which no label applies", row.where)
        yield Texts(row.where, columns.identity(row), own, list(dict.fromkeys(labels)))


def _label_columns(columns: Columns, texts: Sequence[int]) -> list[int]:
    if flag := columns.source.label:
        names = [flag] if flag in columns.table.names else flag.split(",")
        return [columns.find(name.strip(), "--label") for name in names]
    if found := columns.trained("label") or columns.first_of([[name] for name in SET_NAMES], "--label"):
        return found
    others = [n for n in range(len(columns.names)) if n not in texts and n != columns.id]
    if len(flags := columns.flags(others)) > 1:
        trained, names = columns.source.options.columns.get("label", []), columns.table.names
        if trained[1:] and any(names):
            columns.refuse(f"training read a column for each of {str(trained)[:200]}", "--label A,B,...")
        for n in (n for n in others if n not in flags and columns.values(n)):
            columns.source.note("columns with other values than 0 and 1, left out (see --label)", columns.describe([n]))
        return flags
    # Labels recur, and ids do not.
    parts = {n: [x for value in columns.values(n) for x in split_labels(value, SEPARATORS)] for n in others}
    recurring = [n for n in others if len(set(parts[n])) < len(parts[n])]
    return recurring if len(recurring) == 1 else [columns.label(texts)]


def _from_flags(
    source: TaskSource, rows: Sequence[Row], vectors: Sequence[Any], names: list[str] | None, absent: Collection[str]
) -> Iterator[Labels]:
    """Each vector has a 0 or a 1 for each label. With no `names`, its positions number the labels."""
    width = len(next(filter(None, vectors)))
    if names is None:
        known = source.label_names or source.model_labels
        require(len(known) in (0, width), f"{source.name} has vectors of {width} values, for {len(known)} labels")
        names = [named(str(number), rows[0].where, source) for number in range(width)]
    source.declared_labels = names
    values = [[source.text(x, row.where) for x in xs or ()] for row, xs in zip(rows, vectors, strict=True)]
    # Where "no" is never written, an empty cell says it.
    flags = FLAGS if any(FLAGS.get(label_key(x)) is False for own in values for x in own) else FLAGS | {"": False}
    for row, own in zip(rows, values, strict=True):
        where, said = f"{source.name}, {row.where}", [flags.get(label_key(value)) for value in own]
        require(len(own) in (0, width), f"{where}: a vector of {len(own)} values, where the first has {width}")
        for x in (x for x in own if label_key(x) not in flags):
            require(label_key(x) in absent or is_missing(x), f"{where}: a label's value must be 0 or 1, not {x!r}")
        yield None if None in said or not own else list(compress(names, said))


def _from_cells(source: TaskSource, rows: Sequence[Row], cells: list[Any], absent: Collection[str]) -> Iterable[Labels]:
    # Where an empty set is written out, a null is a missing one. Elsewhere it is how pandas reads an empty cell.
    null: Labels = None if any(cell in ("", []) for cell in cells) else []
    # Label Studio wraps several labels in a record.
    cells = [x["choices"] if isinstance(x, dict) and list(x) == ["choices"] else x for x in map(literal, cells)]
    if names := list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell)):
        vectors = [[cell.get(name) or 0 for name in names] if isinstance(cell, dict) else None for cell in cells]
        return _from_flags(source, rows, vectors, [source.text(name, rows[0].where) for name in names], absent)
    texts = {x.strip(): row.where for row, x in zip(rows[::-1], cells[::-1], strict=True) if isinstance(x, str)}
    # A label that is known stays whole. As a key, 3,0 would be the label 3.
    whole = {label.casefold() for label in [*source.model_labels, *source.label_names]}
    joined = {text: where for text, where in texts.items() if text.casefold() not in whole and text[:1] != "["}
    separator, lists = _separator(source, joined), list[Labels]()
    bits = len(set(map(len, texts))) == 1 and all(re.fullmatch("[01]{3,}", text) for text in texts)
    for row, cell in zip(rows, cells, strict=True):
        if isinstance(cell, list):
            lists.append([label for item in cell if (label := source.text(item, row.where))])
        elif NO_VALUE.fullmatch(text := source.text(cell, row.where)):
            lists.append([] if isinstance(cell, str) else null)
        elif label_key(text) in absent:
            lists.append(None)
        else:
            lists.append([text] if text.casefold() in whole else list(text) if bits else split_labels(text, separator))
    filled = list(filter(None, lists))
    if len(set(map(len, filled))) == 1 and filled[0][1:]:
        share = next((x for labels in filled for x in labels if re.fullmatch(r"0?\.\d*[1-9]\d*", x)), None)
        require(not share, f"{source.name} has vectors with values such as {share}: a label's value must be 0 or 1")
    if _are_vectors(filled):
        return _from_flags(source, rows, lists, None, absent)
    sets = [
        labels and [name for x in labels if label_key(x) not in absent and (name := named(x, row.where, source))]
        for row, labels in zip(rows, lists, strict=True)
    ]
    check_classes([(row.where, x) for row, labels in zip(rows, sets, strict=True) for x in labels or ()], source)
    return sets


def _separator(source: TaskSource, texts: dict[str, str]) -> str:
    """The one mark that leaves the fewest new labels, so that with | between labels a comma can stand inside one."""

    def new(marks: str) -> set[str]:
        return {label_key(part) for text in texts for part in split_labels(text, marks)} - source.known_labels

    uses = {x: [text for text in texts if split_labels(text, x)[1:]] for x in SEPARATORS + WEAK_SEPARATORS}
    weak = [x for x in WEAK_SEPARATORS if uses[x] and (len(new(x)) < len(new("|")) or all(map(str.isdecimal, new(x))))]
    best = min([*filter(uses.get, SEPARATORS), *weak], key=lambda mark: len(new(mark)), default=",")
    for mark in filter(uses.get, SEPARATORS):
        if (both := new(best + mark)) != new(best) and len(both) <= len(new(best)):
            where, advice = texts[min(uses[best], uses[mark], key=len)[-1]], "use one, or give --label_names"
            raise InputError(f"{source.name}, {where}: labels are joined by both {best!r} and {mark!r}: {advice}")
    return best


def _are_vectors(lists: Sequence[list[str]]) -> bool:
    """A list of labels names none twice. If all were [0, 1] or [1, 0], every row would have the same labels."""
    keys = [[label_key(item) for item in items] for items in lists]
    flagged = [own for own in keys if len(own) > 1 and all(key in FLAGS for key in own)]
    repeats = sum(len(set(own)) < len(own) for own in flagged)
    return 2 * repeats > len(keys) or len(flagged) == len(keys) > 0
