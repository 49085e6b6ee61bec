"""A number for a text or a pair, read from its first token."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastbert.data.examples import Examples, text_examples
from fastbert.model.batch import Batch
from fastbert.tables.labelled.labels import read_numbers
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts
from fastbert.tasks.classify import logits_by_sequence, text_columns
from fastbert.tasks.metrics import correlations
from fastbert.tasks.review import Review
from fastbert.tasks.task import Objective, named_labels


class Regress(Objective):
    head = "SequenceClassification"
    problem_type = "regression"
    read = staticmethod(read_numbers)
    outputs = staticmethod(logits_by_sequence)

    @classmethod
    def head_settings(cls, records: Sequence[Texts], source: TaskSource) -> dict[str, Any]:
        return named_labels(["score"]) | {"problem_type": cls.problem_type}

    def examples(self, records: Sequence[Texts], source: TaskSource) -> Examples:
        examples = text_examples(records, source, self.splitter)
        if source.labelled:
            examples.targets = np.array([float(record.label) for record in records])
        return examples

    @staticmethod
    def loss_sum(outputs: Tensor, batch: Batch) -> Tensor:
        errors = outputs[:, 0] - batch.targets
        # Any number can be a target, so slack is known by its empty sequence.
        return errors.where(batch.cu_seqlens.diff() > 0, 0).square().sum()

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        return ({"score": score} for score in outputs[:, 0].tolist())

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        return correlations(examples.targets, outputs[:, 0].double().numpy())

    def review(self, examples: Examples, outputs: Tensor) -> Review:
        """The mistakes are the tenth of the rows that are furthest off."""
        review, found = Review(), outputs[:, 0].numpy()
        for number in np.argsort(-abs(found - examples.targets), kind="stable")[: -(-len(found) // 10)]:
            record = examples.records[number]
            review.add_mistake(
                record, label=float(record.label), predicted=float(found[number]), **text_columns(record)
            )
        return review
