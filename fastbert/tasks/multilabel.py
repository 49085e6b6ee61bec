"""Any number of labels for a text or a pair, each decided on its own."""

from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fastbert.data.examples import Examples
from fastbert.model.batch import Batch
from fastbert.tables.labelled.label_sets import read_label_sets
from fastbert.tables.labelled.labels import class_numbers
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts
from fastbert.tasks.classify import Classify, by_record, example_logits, text_columns
from fastbert.tasks.metrics import label_set_scores
from fastbert.tasks.review import NOTHING, Review

# With more pairs of a missed and an added label, a row says nothing of which was taken for which.
MOST_PAIRS = 25


class Multilabel(Classify):
    problem_type = "multi_label_classification"
    read = staticmethod(read_label_sets)

    @staticmethod
    def labels_of(record: Texts) -> Sequence[str]:
        return record.label

    def targets(self, records: Sequence[Texts], source: TaskSource) -> np.ndarray:
        """[records, labels], with further columns for labels that the model lacks."""
        uses = [(record.where, label) for record in records for label in record.label]
        numbers = class_numbers(uses, self.label_names, source) if uses else np.zeros(0, int)
        targets = np.zeros((len(records), max(self.config.num_labels, numbers.max(initial=0) + 1)), bool)
        targets[np.arange(len(records)).repeat([len(record.label) for record in records]), numbers] = True
        return targets

    @staticmethod
    def balancing_weights(targets: np.ndarray, classes: int) -> np.ndarray:
        """For each column, what makes its ones weigh as much as its zeros."""
        return np.maximum((~targets).sum(0), 1) / np.maximum(targets.sum(0), 1)

    @staticmethod
    def loss_sum(outputs: Tensor, batch: Batch) -> Tensor:
        """The mean over labels, summed over examples. A target is 0, or the weight of a 1, or negative in slack."""
        logits, targets = example_logits(outputs, batch), batch.targets
        losses = targets.clamp(min=0) * F.softplus(-logits) + (targets == 0) * F.softplus(logits)
        return losses.sum() / logits.shape[1]

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        names = self.label_names
        for row in by_record(examples, outputs):
            labels = [names[number] for number in np.argsort(-row.numpy(), kind="stable")[: int((row > 0).sum())]]
            yield {"labels": labels, "scores": dict(zip(names, row.sigmoid().tolist(), strict=True))}

    def decisions(self, examples: Examples, outputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        gold, found = examples.record_targets, by_record(examples, outputs).numpy() > 0
        return gold, np.pad(found, ((0, 0), (0, gold.shape[1] - found.shape[1])))

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        return label_set_scores(*self.decisions(examples, outputs))

    def review(self, examples: Examples, outputs: Tensor) -> Review:
        names = [*self.label_names, *examples.source.unseen_labels]
        review = Review(names)
        for record, gold, found in zip(examples.records, *self.decisions(examples, outputs), strict=True):
            sides = (gold, found, gold & found, gold & ~found, found & ~gold)
            wanted, given, right, missed, extra = ([names[n] for n in np.flatnonzero(side)] for side in sides)
            review.count(wanted, given, right)
            if missed or extra:
                paired = 0 < len(missed) * len(extra) <= MOST_PAIRS
                alone = chain(product(missed, [NOTHING]), product([NOTHING], extra))
                review.confusions.update(product(missed, extra) if paired else alone)
                review.add_mistake(record, labels=wanted, predicted=given, **text_columns(record))
        review.confusions.update({(name, name): count for name, count in review.right.items()})
        return review
