"""The tasks' measures, as fractions of 1. One that is undefined is 0."""

import numpy as np


def _ratio(above: float, below: float) -> float:
    return float(above / below) if below else 0.0


def class_scores(gold: np.ndarray, found: np.ndarray, classes: int) -> dict[str, float]:
    """With two classes F1 is the second's. With more it is the mean over those that occur."""
    size = max(classes, int(gold.max()) + 1)
    right, wanted, given = (np.bincount(x, minlength=size).astype(float) for x in (gold[gold == found], gold, found))
    f1, count = 2 * right / np.maximum(wanted + given, 1), float(len(gold))
    spread = np.sqrt((count**2 - wanted @ wanted) * (count**2 - given @ given))
    return {
        "accuracy": _ratio(right.sum(), count),
        "f1": float(f1[1] if classes == 2 else f1[wanted + given > 0].mean()),
        "matthews": _ratio(right.sum() * count - wanted @ given, spread),
    }


def _pearson(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def correlations(gold: np.ndarray, found: np.ndarray) -> dict[str, float]:
    return {"pearson": _pearson(gold, found), "spearman": _pearson(_ranks(gold), _ranks(found))}
