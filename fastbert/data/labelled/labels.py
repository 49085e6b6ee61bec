"""Labels as people type them: in any letter case, and numbers with a point or a comma."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fastbert.data.labelled.source import Source
from fastbert.data.labelled.tables import NUMBER
from fastbert.data.labelled.texts import Texts
from fastbert.errors import require

THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def label_key(label: str) -> str:
    """The same for all spellings of a label. A column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(label.casefold().split()))


def distinct_labels(labels: Iterable[str]) -> list[str]:
    """The commonest spelling of each, numbers first by value, then words by alphabet."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        key = label_key(label)
        spellings.setdefault(key, key if NUMBER.fullmatch(key) else label)
    order = sorted(spellings, key=lambda key: (_number(key) if NUMBER.fullmatch(key) else math.inf, key))
    return [spellings[key] for key in order]


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def with_numbers(source: Source, rows: Sequence[Texts]) -> Iterator[Texts]:
    """The rows whose labels are numbers, spelled as Python reads them."""
    commas = [row for row in rows if "," in row.label]
    decimal_commas = not all(THOUSANDS.fullmatch(row.label) for row in commas)
    for row in rows:
        label, place = row.label.replace("\N{MINUS SIGN}", "-"), f"{source.path}, {row.place}"
        if not any(map(str.isdigit, label)):
            source.note("rows whose label is no number, left out", row.place)
            continue
        require(NUMBER.fullmatch(label) and abs(_number(label)) < 1e15, f"{place}: {label!r} is not a plain number")
        unclear = THOUSANDS.fullmatch(label) and (not decimal_commas or (len(commas) < len(rows) and _has_points(rows)))
        require(not unclear, f"{place}: the comma in {label!r} may mark thousands or decimals; write it with none")
        yield row._replace(label=label.replace(",", "."))


def _has_points(rows: Sequence[Texts]) -> bool:
    return any("." in row.label for row in rows)
