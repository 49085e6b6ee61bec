"""Labels as people type them: in any letter case, as numbers with a point or a comma, or as a mark for "none"."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NoReturn

import numpy as np

from fastbert.errors import InputError, require
from fastbert.tables.labelled.columns import SEVERAL_LABELS
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts, read_texts
from fastbert.tables.read.cells import NUMBER, PLACEHOLDERS, THOUSANDS, label_key

# Its square, summed over a batch, must fit in fp32.
LARGEST = 1e15
MARKED_TAG = re.compile(r"o|[bieslum]-.+|.+-[bieslum]")
YES = frozenset(["1", "+1", "+", "true", "t", "yes", "y", "positive", "pos", "relevant", "label_1", "是"])
NO = frozenset(["0", "-1", "-", "false", "f", "no", "n", "negative", "neg", "irrelevant", "label_0", "否"])
# What stands between joined labels.
SEPARATORS = "|\n;,\N{IDEOGRAPHIC COMMA}"
FULL_WIDTH = str.maketrans(";,", "\N{FULLWIDTH SEMICOLON}\N{FULLWIDTH COMMA}")
log = logging.getLogger(__name__)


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


def split_labels(text: str, marks: str) -> list[str]:
    """Chinese is typed with full-width and plain marks alike."""
    return list(filter(None, map(str.strip, re.split(f"[{re.escape(marks + marks.translate(FULL_WIDTH))}]", text))))


def _refuse_label_sets(rows: Sequence[Texts], source: TaskSource) -> None:
    """Each combination of labels would become a class."""
    first, suspects = {row.label.casefold(): row for row in reversed(rows)}, list[str]()
    for mark in [*SEPARATORS, " "]:
        parts = {key: split_labels(key, mark) for key in first}
        joined = [key for key, own in parts.items() if len(own) > 1]
        of_classes = [key for key in joined if all(part in first for part in parts[key])]
        # Paths through a hierarchy share their parts too, but all have as many.
        varied = len(set(map(len, parts.values()))) > 1 or any(set(own) <= {"0", "1"} for own in parts.values())
        fewer = mark != " " and varied and len({part for own in parts.values() for part in own}) < len(first)
        suspects += joined if fewer else of_classes if 2 * len(of_classes) > len(joined) + 2 * (mark == " ") else []
    if suspects:
        row, advice = first[suspects[-1]], f"{SEVERAL_LABELS}. If it is one class, list the classes with --label_names"
        raise InputError(f"{source.name}, {row.where}: {row.label[:80]!r} looks like several labels: {advice}")


def check_classes(uses: Sequence[tuple[str, str]], source: TaskSource) -> None:
    """From where each label stands and its text: stops at a stray word or at scores, which would become classes."""
    if not source.training or source.label_names or "" in source.settings.no_label:
        return
    counts, first = Counter(label_key(label) for _, label in uses), {label_key(x): (w, x) for w, x in reversed(uses)}

    def refuse(key: str, problem: str) -> NoReturn:
        raise InputError(f"{source.name}, {first[key][0]}: {first[key][1][:80]!r} {problem}")

    for form in (NUMBER, MARKED_TAG):
        strays = [key for key in counts if not form.fullmatch(key)]
        if 0 < 10 * len(strays) < len(uses) and len(counts) > len(strays) + 1 and all(counts[x] == 1 for x in strays):
            refuse(strays[0], "is unlike the other labels: mend it, give it to --no_label, or --no_label '' to keep it")
    values = {key: _number(number) for key in counts if NUMBER.fullmatch(number := key.removesuffix("%"))}
    parts = [key for key, value in values.items() if not value.is_integer() or "%" in key]
    # Classes are numbered with few gaps, or have several rows each.
    scattered = len(values) > 0.9 * len(uses) and np.ptp(list(values.values())) > 2 * len(values)
    if (parts or scattered) and len(values) > (3 if max(map(abs, values.values())) <= 1 else 20):
        advice = "train with --task regress, or give --no_label '' to keep each as a class"
        refuse([*parts, *values][0], f"is one of {len(values):,} numbers, which look like scores: {advice}")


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
    rows, absent, known = list(read_texts(source)), declared_absent(source), source.known_labels
    if source.training and not known:
        _refuse_label_sets(rows, source)
    if not absent:
        guess = source.training and not known
        absent = _placeholders_among({row.label for row in rows}, source) if guess else set(PLACEHOLDERS - known)
        if not source.training and "none" not in known and all(map(NUMBER.fullmatch, known)):
            absent.add("none")
    # Classes such as 1, 1.5 and 2 are their own names.
    keys, kept = {label_key(row.label) for row in rows} - absent, []
    own = keys <= known and any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in map(label_key, source.label_names))
    for row in rows:
        if label_key(row.label) not in absent and (label := row.label if own else named(row.label, row.where, source)):
            kept.append(row._replace(label=label))
        else:
            source.note(f"rows with no label but {row.label!r}, left out (see --no_label)", row.where)
    check_classes([(row.where, row.label) for row in kept], source)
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
    marks = {x for row in rows for x in ".," if x in row.label and not THOUSANDS.fullmatch(row.label)}
    source.remember(decimal_comma="," in marks)
    # Beside 350, and with nothing else to show what a point is, 1.200 may be twelve hundred.
    large = source.suffix in (".csv", ".tsv", ".txt") and any(re.fullmatch(r"-?\d{2,}", row.label) for row in rows)
    marks = (marks or ({"."} if not large else set())) | ({","} if source.options.decimal_comma else set())
    absent = declared_absent(source)
    for row in rows:
        label = unicodedata.normalize("NFKC", row.label).replace("\N{MINUS SIGN}", "-")
        if not any(map(str.isdigit, label)) or label_key(label) in absent:
            source.note("rows whose label is no number, left out", row.where)
            continue
        where, unclear = f"{source.name}, {row.where}", THOUSANDS.fullmatch(label) and label[-4] not in marks
        mark = "comma" if "," in label else "point"
        require(NUMBER.fullmatch(label), f"{where}: {label!r} is not a plain number")
        require(abs(_number(label)) < LARGEST, f"{where}: {label} is beyond {LARGEST:g}; scale the labels down")
        require(not unclear, f"{where}: the {mark} in {label!r} may mark thousands or decimals: drop it, or add a 0")
        yield row._replace(label=label.replace(",", "."))
