"""Entities as ranges of a raw text's characters, and the words and tags that stand for them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastbert.errors import require
from fastbert.tables.labelled.labels import label_key, named
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import literal

# The keys that spaCy, Prodigy, doccano, Label Studio, transformers and Chinese data sets use. The first found counts.
SPAN_COLUMNS = ["entities", "spans", "ents", "annotations", "label", "labels"]
STARTS = ["start_char", "start", "start_offset", "start_idx", "begin"]
ENDS = ["end_char", "end", "end_offset", "end_idx"]
TYPES = ["label", "labels", "type", "tag", "entity_group", "entity_type", "entity"]


class Span(NamedTuple):
    type: str
    start: int
    end: int


def _entries(cell: Any) -> Any:
    """A list of one entry for each span. The hub has a record of lists, and spaCy wraps its list in a record."""
    cell = literal(cell)
    if not isinstance(cell, dict):
        return [] if cell in (None, "") or cell != cell else cell
    if inner := next((key for key in SPAN_COLUMNS if key in cell and cell.keys().isdisjoint(STARTS)), None):
        return cell[inner]
    if all(isinstance(values, list) for values in cell.values()):
        return [dict(zip(cell, values, strict=False)) for values in zip(*cell.values(), strict=False)]
    return [cell]


def holds_spans(cell: Any) -> bool:
    entries = _entries(cell)
    return isinstance(entries, list) and any(isinstance(entry, dict | list | tuple) for entry in entries)


def _fields(entry: Any) -> list[Any]:
    """Its start, end and type, and the text that it claims to cover."""
    if isinstance(entry, dict):
        entry = entry["value"] if isinstance(entry.get("value"), dict) else entry
        start, end, kind = (next((entry[x] for x in keys if x in entry), None) for keys in (STARTS, ENDS, TYPES))
        claimed = entry.get("text") or (entry.get("entity") != kind and entry.get("entity"))
        return [start, end, kind[0] if isinstance(kind, list) and len(kind) == 1 else kind, claimed]
    return [*entry, None] if isinstance(entry, list | tuple) and len(entry) == 3 else [None] * 4


def read_spans(source: TaskSource, where: str, text: str, cell: Any) -> Iterator[Span]:
    """Without any spaces at their ends."""
    entries, named_row = _entries(cell), f"{source.name}, {where}"
    require(isinstance(entries, list), f"{named_row}: entities must be a list, each with a start, an end and a label")
    for entry in entries:
        start, end, kind, claimed = _fields(entry)
        start, end = (label_key(str(number)) for number in (start, end))
        kind, what = named(source.text(kind, where), where, source), f"{named_row}: the entity {str(entry)[:200]}"
        require(
            re.fullmatch(r"\d{1,12} \d{1,12}", f"{start} {end}") and kind, f"{what} needs a start, an end and a label"
        )
        covered, rule = text[int(start) : int(end)], "offsets count characters from 0, and the end is left out"
        require(covered.strip() and int(end) <= len(text), f"{what} is empty or outside the text: {rule}")
        agrees = not isinstance(claimed, str) or claimed.strip() == covered.strip()
        require(agrees, f"{what} covers {covered[:80]!r}: {rule}")
        yield Span(kind, int(end) - len(covered.lstrip()), int(start) + len(covered.rstrip()))


def tags_of(source: TaskSource, where: str, words: Sequence[tuple[int, int]], spans: Sequence[Span]) -> list[str]:
    """For words that start and end at those characters. Of spans that overlap, the longest has the words."""
    tags, starts, ends = ["O"] * len(words), [start for start, _ in words], [end for _, end in words]
    for kind, start, end in sorted(spans, key=lambda span: (span.start - span.end, span)):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        if set(tags[first:stop]) != {"O"}:
            source.note("entities that overlap a longer one, which are scored but not learnt", where)
            continue
        if (starts[first], ends[stop - 1]) != (start, end):
            source.note("entities that start or end inside a word, which is tagged whole", where)
        tags[first:stop] = [f"B-{kind}"] + [f"I-{kind}"] * (stop - first - 1)
    return tags
