"""The tasks' measures, as fractions of 1. One that is undefined is 0."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fastbert.tables.labelled.tagged import CHINESE

PREFIXED = re.compile(r"(?P<mark>[OBIESLUM])(?:[-_:.](?P<kind>.*))?", re.IGNORECASE)
SUFFIXED = re.compile(r"(?:(?P<kind>.*)[-_:.])?(?P<mark>[OBIESLUM])", re.IGNORECASE)
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _ratio(above: float, below: float) -> float:
    return float(above / below) if below else 0.0


def class_scores(gold: np.ndarray, found: np.ndarray, classes: int, positive: int = 1) -> dict[str, float]:
    """With two classes F1 is the positive one's. With more it is the mean over those that occur."""
    size = max(classes, int(gold.max()) + 1)
    right, wanted, given = (np.bincount(x, minlength=size).astype(float) for x in (gold[gold == found], gold, found))
    f1, count = 2 * right / np.maximum(wanted + given, 1), float(len(gold))
    spread = np.sqrt((count**2 - wanted @ wanted) * (count**2 - given @ given))
    return {
        "accuracy": _ratio(right.sum(), count),
        "f1": float(f1[positive] if classes == 2 else f1[wanted + given > 0].mean()),
        "matthews": _ratio(right.sum() * count - wanted @ given, spread),
    }


def match_scores(right: int, wanted: int, given: int) -> dict[str, float]:
    return {"f1": _ratio(2 * right, wanted + given), "precision": _ratio(right, given), "recall": _ratio(right, wanted)}


def label_set_scores(gold: np.ndarray, found: np.ndarray) -> dict[str, float]:
    """From booleans, [rows, labels]. Accuracy is the share of rows with every label right."""
    right, both = (gold & found).sum(0), gold.sum(0) + found.sum(0)
    return {
        "micro_f1": _ratio(2 * right.sum(), both.sum()),
        "macro_f1": float(np.mean(2 * right / np.maximum(both, 1))),
        "accuracy": float((gold == found).all(1).mean()),
    }


def _pearson(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def correlations(gold: np.ndarray, found: np.ndarray) -> dict[str, float]:
    return {"pearson": _pearson(gold, found), "spearman": _pearson(_ranks(gold), _ranks(found))}


class TagScheme:
    """How a model's tags mark where entities begin and end: before the type, as B-PER, or after it, as PER-B."""

    def __init__(self, tags: Sequence[str]) -> None:
        self.pattern = max((PREFIXED, SUFFIXED), key=lambda pattern: sum(bool(pattern.fullmatch(tag)) for tag in tags))
        marked = (found for tag in tags if (found := self.pattern.fullmatch(tag)))
        # Parts of speech and numbered tags mark none.
        self.marks_entities = any(x[0].upper() == "O" or (x["mark"].upper() in "BI" and x["kind"]) for x in marked)

    def entities(self, tags: Sequence[str]) -> list[tuple[str, int, int]]:
        """The type, first word and end of each, by CoNLL's rules: an I- tag that follows no B- begins one too."""
        found: list[tuple[str, int, int]] = []
        open_kind = None
        for number, tag in enumerate(tags):
            marked = self.pattern.fullmatch(tag)
            mark, kind = (marked["mark"].upper(), marked["kind"] or "") if marked else ("I", tag)
            if mark != "O":
                goes_on = kind == open_kind and mark not in "BSU"
                found.append((kind, found.pop()[1] if goes_on else number, number + 1))
            open_kind = kind if mark in "BIM" else None
        return found

    def scores(self, gold: Sequence[Sequence[str]], found: Sequence[Sequence[str]]) -> dict[str, float]:
        wanted, given = ({(n, *e) for n, tags in enumerate(x) for e in self.entities(tags)} for x in (gold, found))
        return match_scores(len(wanted & given), len(wanted), len(given))


def _answer_words(text: str, chinese: bool) -> list[str]:
    text = text.lower().translate(NO_PUNCTUATION)
    if chinese:
        text = "".join(character for character in text if not unicodedata.category(character).startswith("P"))
        text = re.sub(CHINESE, r" \g<0> ", text)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def answer_scores(answer: str, golds: Sequence[str], question: str) -> tuple[float, float]:
    """SQuAD's exact match and F1 against the nearest gold answer. For a Chinese question each character is a word."""
    chinese = bool(re.search(CHINESE, question))
    given = _answer_words(answer, chinese)
    wanted = [words for gold in golds if (words := _answer_words(gold, chinese))] or [[]]
    overlaps = (_ratio(2 * (Counter(given) & Counter(words)).total(), len(given) + len(words)) for words in wanted)
    return (1.0, 1.0) if given in wanted else (0.0, max(overlaps))
