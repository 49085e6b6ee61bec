"""Texts with any number of labels: as lists, as joined strings, as 0/1 vectors, or with a column for each label."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from fastbert.errors import require
from fastbert.tables.labelled.columns import FLAGS, LABELS, Columns
from fastbert.tables.labelled.labels import PLACEHOLDERS, SEPARATORS, declared_absent, label_key, named, split_labels
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import NO_VALUE, Texts, literal, read_texts
from fastbert.tables.read.table import Row

# These also stand inside names, so they separate only where that leaves fewer labels.
WEAK_SEPARATORS = " /+#"
SET_NAMES = [*LABELS, "tags", "categories", "classes", "topics"]
# A row's labels, or None where they are not known.
Labels = list[str] | None


def read_label_sets(source: TaskSource) -> Iterable[Texts]:
    """Each record's label is a list."""
    return _labelled(source) if source.labelled else read_texts(source)


def _labelled(source: TaskSource) -> Iterator[Texts]:
    columns = Columns(source)
    rows, texts = list(columns.table.rows), columns.texts()
    wanted = _label_columns(columns, texts, rows)
    columns.settle(texts, wanted)
    absent = declared_absent(source) or PLACEHOLDERS - set(map(label_key, [*source.model_labels, *source.label_names]))
    cells = [[row.cells[n] for n in wanted] for row in rows]
    sets: Iterable[Labels]
    if len(wanted) > 1:
        names = [source.text(columns.table.names[n], "the header") for n in wanted]
        sets = _from_flags(source, rows, cells, names if all(names) else None, absent)
    else:
        sets = _from_cells(source, rows, [cell for [cell] in cells], absent)
    for row, labels in zip(rows, sets, strict=True):
        own = [source.text(row.cells[n], row.where) for n in texts]
        if labels is None or not any(own):
            source.note(f"rows {'whose labels are missing' if any(own) else 'with no text'}, left out", row.where)
            continue
        if not labels:
            source.note("rows to which no label applies", row.where)
        yield Texts(row.where, columns.identity(row), own, list(dict.fromkeys(labels)))


def _label_columns(columns: Columns, texts: Sequence[int], rows: Sequence[Row]) -> list[int]:
    if flag := columns.source.label:
        return [
            columns.find(name.strip(), "--label")
            for name in ([flag] if flag in columns.table.names else flag.split(","))
        ]
    if found := columns.trained("label") or columns.first_of([[name] for name in SET_NAMES], "--label"):
        return found
    others = [n for n in range(len(columns.names)) if n not in texts and n != columns.id]
    if len(flags := columns.flags(others, rows)) > 1:
        trained, names = columns.source.options.columns.get("label", []), columns.table.names
        if trained[1:] and any(names):
            columns.refuse(f"training read a column for each of {str(trained)[:200]}", "--label A,B,...")
        return flags
    # Labels recur, and ids do not.
    parts = {n: [x for value in columns.values(n) for x in re.split(f"[{SEPARATORS}]", value)] for n in others}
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
    keys = [[label_key(source.text(x, row.where)) for x in xs or ()] for row, xs in zip(rows, vectors, strict=True)]
    # Where "no" is never written, an empty cell says it.
    flags = FLAGS if any(FLAGS.get(key) is False for own in keys for key in own) else FLAGS | {"": False}
    for row, own in zip(rows, keys, strict=True):
        where = f"{source.name}, {row.where}"
        require(len(own) in (0, width), f"{where}: a vector of {len(own)} values, where the first has {width}")
        strays = [key for key in own if key not in flags]
        for key in strays:
            require(key in absent or NO_VALUE.fullmatch(key), f"{where}: a label's value must be 0 or 1, not {key!r}")
        yield None if strays or not own else [name for name, key in zip(names, own, strict=True) if flags[key]]


def _from_cells(source: TaskSource, rows: Sequence[Row], cells: list[Any], absent: Collection[str]) -> Iterable[Labels]:
    # Where an empty set is written out, a null is a missing one. Elsewhere it is how pandas reads an empty cell.
    null: Labels = None if any(cell in ("", []) for cell in cells) else []
    cells = [literal(cell) for cell in cells]
    if names := list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell)):
        vectors = [[cell.get(name) or 0 for name in names] if isinstance(cell, dict) else None for cell in cells]
        return _from_flags(source, rows, vectors, [source.text(name, rows[0].where) for name in names], absent)
    texts = {cell.strip() for cell in cells if isinstance(cell, str)}
    separator, lists = _separator(source, [text for text in texts if not text.startswith("[")]), list[Labels]()
    bits = len(set(map(len, texts))) == 1 and all(re.fullmatch("[01]{3,}", text) for text in texts)
    whole = set(map(label_key, [*source.model_labels, *source.label_names]))
    for row, cell in zip(rows, cells, strict=True):
        if isinstance(cell, list):
            lists.append([label for item in cell if (label := source.text(item, row.where))])
        elif NO_VALUE.fullmatch(text := source.text(cell, row.where)):
            lists.append([] if isinstance(cell, str) else null)
        elif label_key(text) in absent:
            lists.append(None)
        else:
            lists.append([text] if label_key(text) in whole else list(text) if bits else split_labels(text, separator))
    filled = list(filter(None, lists))
    if len(set(map(len, filled))) == 1 and filled[0][1:]:
        share = next((x for labels in filled for x in labels if re.fullmatch(r"0?\.\d*[1-9]\d*", x)), None)
        require(not share, f"{source.name} has vectors with values such as {share}: a label's value must be 0 or 1")
    if _are_vectors(filled):
        return _from_flags(source, rows, lists, None, absent)
    return [
        labels and [name for x in labels if label_key(x) not in absent and (name := named(x, row.where, source))]
        for row, labels in zip(rows, lists, strict=True)
    ]


def _separator(source: TaskSource, texts: Collection[str]) -> str:
    """One for the whole file, so that with | between labels a comma can stand inside one."""
    strong = [mark for mark in SEPARATORS if any(mark in text for text in texts)]
    known = set(map(label_key, [*source.model_labels, *source.label_names]))

    def separates(mark: str) -> bool:
        parts = {label_key(part) for text in texts for part in split_labels(text, mark)}
        return any(mark in text for text in texts) and (
            len(parts) < len(set(map(label_key, texts))) or parts <= known or all(map(str.isdecimal, parts))
        )

    return next(iter(strong), None) or next(filter(separates, WEAK_SEPARATORS), SEPARATORS[0])


def _are_vectors(lists: Sequence[list[str]]) -> bool:
    """A list of labels names none twice. If all were [0, 1] or [1, 0], every row would have the same labels."""
    keys = [[label_key(item) for item in items] for items in lists]
    flagged = [own for own in keys if len(own) > 1 and all(key in FLAGS for key in own)]
    repeats = sum(len(set(own)) < len(own) for own in flagged)
    return 2 * repeats > len(keys) or len(flagged) == len(keys) > 0
