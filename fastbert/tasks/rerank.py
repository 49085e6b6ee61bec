"""A reranker's one logit, which goes on learning from 0/1 labels by the logistic loss that made it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastbert.data.examples import Examples
from fastbert.errors import require
from fastbert.tables.labelled.labels import NO, YES
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts
from fastbert.tables.read.cells import PLACEHOLDERS, label_key
from fastbert.tasks.classify import Classify, by_record
from fastbert.tasks.metrics import correlations
from fastbert.tasks.multilabel import Multilabel


class Rerank(Classify):
    loss_sum = staticmethod(Multilabel.loss_sum)
    balancing_weights = staticmethod(Multilabel.balancing_weights)

    @property
    def label_names(self) -> list[str]:
        return ["0", "1"]

    def targets(self, records: Sequence[Texts], source: TaskSource) -> np.ndarray:
        for record in records:
            refusal = f"{source.name}, {record.where}: this model's labels are 0 and 1, not {record.label!r}"
            require(relevance(record.label, source) is not None, refusal)
        source.remember(reranks=True)
        if any(label_key(record.label) in PLACEHOLDERS for record in records):
            # Here -1 is a no, and so it must be in later files.
            source.remember(no_label=source.options.no_label or [""])
        return np.array([[relevance(record.label, source)] for record in records])

    def positive_class(self, gold: np.ndarray, source: TaskSource) -> int:
        return 1

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        """`score` is the logit, as it was before fine-tuning."""
        logits = by_record(examples, outputs)[:, 0]
        for score, probability in zip(logits.tolist(), logits.sigmoid().tolist(), strict=True):
            yield {"label": str(int(score > 0)), "score": score, "probability": probability}

    def decisions(self, examples: Examples, outputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return examples.record_targets[:, 0].astype(int), (by_record(examples, outputs)[:, 0] > 0).long().numpy()

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        gold, logits = examples.record_targets[:, 0].astype(float), by_record(examples, outputs)[:, 0].double().numpy()
        return super().scores(examples, outputs) | correlations(gold, logits)


def relevance(label: str, source: TaskSource) -> bool | None:
    """None if the label is neither a yes nor a no. Two named classes stand for 0 and 1."""
    if (key := label_key(label)) in YES | NO:
        return key in YES
    return (
        bool(source.label_names.index(label)) if len(source.label_names) == 2 and label in source.label_names else None
    )
