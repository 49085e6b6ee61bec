"""Entities as ranges of a raw text's characters, and the words and tags that stand for them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastbert.errors import require
from fastbert.tables.labelled.labels import named
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import literal
from fastbert.tables.read.cells import label_key

# The keys that spaCy, Prodigy, doccano, Label Studio, transformers and Chinese data sets use. The first found counts.
SPAN_COLUMNS = ["entities", "spans", "ents", "annotations", "label", "labels"]
STARTS = ["start_char", "start", "start_offset", "start_idx", "begin"]
ENDS = ["end_char", "end", "end_offset", "end_idx"]
TYPES = ["label", "labels", "type", "tag", "entity_group", "entity_type", "entity"]
WIDE = re.compile("[\U00010000-\U0010ffff]")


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


def _fields(entry: Any, utf16_text: str) -> list[Any]:
    """Its start and end in characters, or -1; its type; and the text that it claims to cover."""
    start, end, kind, claimed = [*entry, None] if isinstance(entry, list | tuple) and len(entry) == 3 else [None] * 4
    if isinstance(entry, dict):
        entry = entry["value"] if isinstance(entry.get("value"), dict) else entry
        start, end, kind = (next((entry[x] for x in keys if x in entry), None) for keys in (STARTS, ENDS, TYPES))
        claimed = entry.get("text") or (entry.get("entity") != kind and entry.get("entity"))
    edges = [int(key) if re.fullmatch(r"\d{1,12}", key := label_key(str(edge))) else -1 for edge in (start, end)]
    doubled = [found.start() + n + 1 for n, found in enumerate(WIDE.finditer(utf16_text))]
    start, end = (edge - bisect_left(doubled, edge) for edge in edges)
    return [start, end, kind[0] if isinstance(kind, list) and len(kind) == 1 else kind, claimed]


def _misfits(text: str, entry: Any, units: bool) -> bool:
    """Whether it covers other text than it claims, or has an edge on a space, in a word or beyond the text."""
    start, end, _, claimed = _fields(entry, text if units else "")
    if isinstance(claimed, str):
        return claimed.strip() != text[start:end].strip()
    cuts = any(re.fullmatch("[A-Za-z0-9]{2}", text[n - 1 : n + 1]) for n in (start, end))
    return cuts or len(text[start:end].strip()) != end - start


def counts_utf16(rows: Iterable[tuple[str, Any]]) -> bool:
    """Tools that run in a browser count an emoji as two. All the texts that have one decide, with their spans."""
    wide = [(text, x) for text, cell in rows if WIDE.search(text) and holds_spans(cell) for x in _entries(cell)]
    return 2 * sum(_misfits(text, x, True) for text, x in wide) < sum(_misfits(text, x, False) for text, x in wide)


def read_spans(source: TaskSource, where: str, text: str, cell: Any, utf16: bool) -> Iterator[Span]:
    """Without any spaces at their ends."""
    entries, named_row = _entries(cell), f"{source.name}, {where}"
    require(isinstance(entries, list), f"{named_row}: entities must be a list, each with a start, an end and a label")
    if utf16 and WIDE.search(text):
        source.note("texts whose offsets count UTF-16 units, and were converted to characters", where)
    for entry in (x for x in entries if not (isinstance(x, dict) and x.get("answer") in ("reject", "ignore"))):
        start, end, kind, claimed = _fields(entry, text if utf16 else "")
        kind, what = named(source.text(kind, where), where, source), f"{named_row}: the entity {str(entry)[:200]}"
        require(min(start, end) >= 0 and kind, f"{what} needs a start, an end and a label")
        covered, rule = text[start:end], "offsets count characters from 0, and the end is left out"
        require(covered.strip() and end <= len(text), f"{what} is empty or outside the text: {rule}")
        agrees = not isinstance(claimed, str) or claimed.strip() == covered.strip()
        require(agrees, f"{what} covers {covered[:80]!r}: {rule}")
        yield Span(kind, end - len(covered.lstrip()), start + len(covered.rstrip()))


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
