"""Labels as people type them: in any letter case, and numbers with a point or a comma."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fastbert.data.labelled.texts import Texts
from fastbert.data.read.source import DataSource
from fastbert.data.read.tables import NUMBER
from fastbert.errors import require

# Its square, summed over a batch, must fit in fp32.
LARGEST = 1e15
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def label_key(label: str) -> str:
    """The same for all spellings of a label. A column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain)


def count_labels(labels: Iterable[str]) -> dict[str, int]:
    """Under the commonest spelling of each: numbers first by value, then words by alphabet."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for label, count in Counter(labels).most_common():
        key = label_key(label)
        counts[key] += count
        spellings.setdefault(key, key if NUMBER.fullmatch(key) else label)
    order = sorted(spellings, key=lambda key: (_number(key) if NUMBER.fullmatch(key) else math.inf, key))
    return {spellings[key]: counts[key] for key in order}


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def with_numbers(source: DataSource, rows: Sequence[Texts]) -> Iterator[Texts]:
    """The rows whose labels are numbers, spelled as Python reads them."""
    decimal_commas = any("," in row.label and not THOUSANDS.fullmatch(row.label) for row in rows)
    for row in rows:
        label = unicodedata.normalize("NFKC", row.label).replace("\N{MINUS SIGN}", "-")
        if not any(map(str.isdigit, label)):
            source.note("rows whose label is no number, left out", row.place)
            continue
        place, unclear = f"{source.path}, {row.place}", THOUSANDS.fullmatch(label) and not decimal_commas
        require(NUMBER.fullmatch(label), f"{place}: {label!r} is not a plain number")
        require(abs(_number(label)) < LARGEST, f"{place}: {label} is beyond {LARGEST:g}; scale the labels down")
        require(not unclear, f"{place}: the comma in {label!r} may mark thousands or decimals; write it with none")
        yield row._replace(label=label.replace(",", "."))
