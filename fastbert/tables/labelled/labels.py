"""Labels as people type them: in any letter case, as numbers with a point or a comma, or as a mark for "none"."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from fastbert.errors import InputError, require
from fastbert.tables.labelled.columns import SEVERAL_LABELS
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts, literal, read_texts
from fastbert.tables.read.header import NUMBER

# Its square, summed over a batch, must fit in fp32.
LARGEST = 1e15
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# What data sets put where a row has no label, as `label_key` spells it.
PLACEHOLDERS = frozenset(["-1", "-100", "-", "--", "?", "na", "n/a", "null", "\\n"])
YES = frozenset(["1", "+1", "+", "true", "t", "yes", "y", "positive", "pos", "relevant", "label_1", "是"])
NO = frozenset(["0", "-1", "-", "false", "f", "no", "n", "negative", "neg", "irrelevant", "label_0", "否"])
# What stands between joined labels. The first that a file has is its separator.
SEPARATORS = "|\n;\N{FULLWIDTH SEMICOLON},\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}"
log = logging.getLogger(__name__)


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """The same for all spellings of a label. A column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    plain = " ".join(unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-").casefold().split())
    return plain if THOUSANDS.fullmatch(plain) else re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain)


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


def _listed(labels: Iterable[str]) -> str:
    return str(list(labels))[:200]


def plainly_positive(names: Sequence[str]) -> int | None:
    """Of two classes, the one that says yes where the other says no: 1 beside 0, or spam beside not_spam."""
    keys = list(map(label_key, names))
    for number, (key, other) in enumerate([keys, keys[::-1]] if len(keys) == 2 else []):
        if (key in YES and other in NO) or re.fullmatch(rf"(not?|non)[-_ ]?{re.escape(key)}", other):
            return number
    return None


def split_labels(text: str, separator: str) -> list[str]:
    """Chinese is typed with full-width and plain marks alike."""
    alike = [mark for mark in SEPARATORS if label_key(mark) == label_key(separator) != ""] or [separator]
    return [label for part in re.split("|".join(map(re.escape, alike)), text) if (label := part.strip())]


def _refuse_label_sets(rows: Sequence[Texts], source: TaskSource) -> None:
    """Each combination of labels would become a class."""
    first = {label_key(row.label): row for row in reversed(rows)}
    suspects = [key for key in first if isinstance(found := literal(key), list) and len(found) > 1]
    suspects = suspects if all(key.startswith(("[", "{")) for key in first) else []
    for mark in [*SEPARATORS, " "]:
        parts = {key: split_labels(key, mark) for key in first}
        joined = [key for key, own in parts.items() if len(own) > 1]
        of_classes = [key for key in joined if all(part in first for part in parts[key])]
        # Paths through a hierarchy share their parts too, but all have as many.
        varied = len(set(map(len, parts.values()))) > 1 or any(set(own) <= {"0", "1"} for own in parts.values())
        fewer = mark != " " and varied and len({part for own in parts.values() for part in own}) < len(first)
        suspects += joined if fewer else of_classes if 2 * len(of_classes) > len(joined) + 2 * (mark == " ") else []
    if suspects:
        row = first[suspects[-1]]
        raise InputError(
            f"{source.name}, {row.where}: {row.label[:80]!r} looks like several labels: {SEVERAL_LABELS}. "
            "If it is one class, list the classes with --label_names"
        )


def declared_absent(source: TaskSource) -> set[str]:
    """The keys of the labels that the user says stand for none, now or when the model was trained."""
    flag = source.settings.no_label
    source.remember(no_label=flag)
    return set(map(label_key, flag or source.options.no_label))


def _placeholders_among(labels: Collection[str], source: TaskSource) -> set[str]:
    """Those of a training file's labels that stand for none. Beside some others, the same marks are classes."""
    keys = set(map(label_key, labels))
    real = keys - PLACEHOLDERS - {"none"}
    marks = keys & PLACEHOLDERS
    if all(map(NUMBER.fullmatch, real)):
        marks |= keys & {"none"}
    if len(real) < 2 or any(re.match(r"-\.?\d", key) for key in real):
        marks -= {"-1"}
    if "+" in real:
        marks -= {"-"}
    codes = "NA" in labels and all(re.fullmatch("[A-Z]{2}", label) for label in labels if label_key(label) in real)
    if len(keys - marks) < 2:
        return set()
    if unclear := "-1" if "-1" in marks and real == {"0", "1"} else "NA" if codes else None:
        raise InputError(
            f"{source.name}: among the labels {_listed(count_labels(labels))}, {unclear} may be a class or mean no "
            f"label: give --no_label '' to keep it, or --no_label {unclear} to leave those rows out"
        )
    return marks


def named(label: str, where: str, source: TaskSource) -> str:
    """A number's name, where the data or --label_names has names. A negative number is then no label."""
    names, key = source.label_names, label_key(label)
    if not names or not re.fullmatch(r"-?\d{1,18}", key):
        return label
    require(int(key) < len(names), f"{source.name}, {where}: {key} is beyond the labels {_listed(names)}, from 0")
    return names[int(key)] if int(key) >= 0 else ""


def read_classes(source: TaskSource) -> Iterable[Texts]:
    if not source.labelled:
        return read_texts(source)
    rows, absent = list(read_texts(source)), declared_absent(source)
    known = set(map(label_key, [*source.model_labels, *source.label_names]))
    if source.training and not known:
        _refuse_label_sets(rows, source)
    if not absent:
        guess = source.training and not known
        absent = _placeholders_among({row.label for row in rows}, source) if guess else set(PLACEHOLDERS - known)
        if not source.training and "none" not in known and all(map(NUMBER.fullmatch, known)):
            absent.add("none")
    kept = []
    for row in rows:
        if label_key(row.label) not in absent and (label := named(row.label, row.where, source)):
            kept.append(row._replace(label=label))
        else:
            source.note(f"rows with no label but {row.label!r}, left out (see --no_label)", row.where)
    return kept


def class_names(labels: Sequence[str], source: TaskSource) -> list[str]:
    """The classes of a new head, in order."""
    counts = count_labels(labels)
    described = ", ".join(f"{name!r} ({count:,})" for name, count in list(counts.items())[:30])
    log.info("%s: %d labels: %s", source.name, len(counts), described)
    require(labels, f"{source.name} has no row with a label")
    enough = len(counts) > 1 or source.declared_labels
    require(enough, f"{source.name} has only the label {labels[0]!r}, and training needs two or more")
    source.remember(sorted_labels=not source.label_names)
    names = source.label_names or list(count_labels(source.declared_labels) or counts)
    require(len(set(names)) == len(names), f"{source.name}: the labels {_listed(names)} have a name twice")
    keys = set(map(label_key, names))
    others = [label for label in counts if label_key(label) not in keys]
    require(not others, f"{source.name} has labels that --label_names lacks: {_listed(others)}")
    return names


def _model_numbers(labels: Collection[str], names: Sequence[str], source: TaskSource) -> dict[str, int]:
    """The model's number for each label's key. Words meet numbers only where the order of the words is known."""
    keys = [re.sub(r"^label_(?=\d+$)", "", label_key(name)) for name in names]
    numbers = {label_key(name): n for n, name in enumerate(names)} | {key: n for n, key in enumerate(keys)}
    theirs = list(map(label_key, source.label_names))
    if theirs and numbers.keys() >= set(theirs):
        return numbers
    if theirs and all(map(str.isdecimal, keys)):
        return {key: numbers[str(n)] for n, key in enumerate(theirs) if str(n) in numbers}
    by_position = {key: n for n, key in enumerate(theirs or map(str, range(len(names))))}
    agrees = len(by_position) == len(names) and all(numbers.get(key, n) == n for key, n in by_position.items())
    renamed = theirs or numbers.keys().isdisjoint(by_position)
    if not (agrees and renamed and by_position.keys() >= set(map(label_key, labels))):
        return numbers
    require(
        not source.options.sorted_labels,
        f"{source.name} numbers its labels, and nothing says which of the model's {_listed(names)} each stands for: "
        "list those in the order of the numbers 0, 1, ... with --label_names",
    )
    # Data sets on the hub number their labels as its models do.
    log.warning("%s: labels 0, 1, ... are taken to be the model's %s (see --label_names)", source.name, _listed(names))
    return by_position


def class_numbers(labels: Sequence[tuple[str, str]], names: Sequence[str], source: TaskSource) -> np.ndarray:
    """From where each label stands and its text. Those that the model lacks get numbers beyond its own."""
    distinct = list(dict.fromkeys(label for _, label in labels))
    by_key, unseen = _model_numbers(distinct, names, source), dict[str, int]()
    # Names from a schema can differ in nothing but their letter case.
    exact = {name: n for n, name in enumerate(names)} if set(source.label_names) <= set(names) else {}
    numbers = {label: exact.get(label, by_key.get(label_key(label))) for label in distinct}
    require(
        any(number is not None for number in numbers.values()),
        f"{source.name} has none of the model's labels, which are {_listed(names)}; it has {_listed(distinct)}. "
        "If one side has numbers for the other's words, give --label_names",
    )
    found, source.unseen_labels = np.empty(len(labels), np.int64), []
    for index, (where, label) in enumerate(labels):
        if (number := numbers[label]) is None:
            extra = unseen.setdefault(label_key(label), len(unseen))
            source.unseen_labels += [label] * (extra == len(source.unseen_labels))
            what, number = f"the label {label!r}" if extra < 10 else "other labels", len(names) + extra
            source.note(f"uses of {what}, never seen in training, counted as wrong", where)
        found[index] = number
    return found


def read_numbers(source: TaskSource) -> Iterable[Texts]:
    return _with_numbers(source, list(read_texts(source))) if source.labelled else read_texts(source)


def _with_numbers(source: TaskSource, rows: Sequence[Texts]) -> Iterator[Texts]:
    """The rows whose labels are numbers, spelled as Python reads them."""
    commas = any("," in row.label and not THOUSANDS.fullmatch(row.label) for row in rows)
    source.remember(decimal_comma=commas)
    absent, commas = declared_absent(source), commas or source.options.decimal_comma
    for row in rows:
        label = unicodedata.normalize("NFKC", row.label).replace("\N{MINUS SIGN}", "-")
        if not any(map(str.isdigit, label)) or label_key(label) in absent:
            source.note("rows whose label is no number, left out", row.where)
            continue
        where, unclear = f"{source.name}, {row.where}", "," in label and THOUSANDS.fullmatch(label) and not commas
        require(NUMBER.fullmatch(label), f"{where}: {label!r} is not a plain number")
        require(abs(_number(label)) < LARGEST, f"{where}: {label} is beyond {LARGEST:g}; scale the labels down")
        require(not unclear, f"{where}: the comma in {label!r} may mark thousands or decimals; write it with none")
        yield row._replace(label=label.replace(",", "."))
