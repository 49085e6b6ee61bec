"""A class for a text or a pair, read from its first token. A long text may be read in windows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastbert.data.examples import Examples, text_examples, window_examples
from fastbert.data.ragged import cumulative
from fastbert.model.batch import Batch
from fastbert.model.bert import class_loss_sum, encode, sequence_logits
from fastbert.tables.labelled.labels import class_names, class_numbers, plainly_positive, read_classes
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts
from fastbert.tasks.metrics import class_scores
from fastbert.tasks.review import Review
from fastbert.tasks.task import Objective, first_rows, named_labels


def logits_by_sequence(model: Any, batch: Batch) -> Tensor:
    return sequence_logits(model, first_rows(encode(model.base_model, batch.tokens, batch.rows), batch)).float()


def _pooled(logits: Tensor, cu_windows: Tensor) -> Tensor:
    """For each text and label, the log of the mean of exp(logit) over the text's windows.

    A mean would dilute evidence that is in one window. A maximum would train that window only once it had been found.
    """
    # Any slack becomes one more text, whose result is dropped.
    cu_windows = F.pad(cu_windows, (0, 1), value=len(logits))
    owners = torch.searchsorted(cu_windows, torch.arange(len(logits), device=logits.device), right=True) - 1
    highest = torch.segment_reduce(logits.detach(), "max", offsets=cu_windows, unsafe=True).nan_to_num(neginf=0)
    sums = torch.segment_reduce((logits - highest[owners]).exp(), "sum", offsets=cu_windows, unsafe=True)
    counts = cu_windows.diff()[:, None]
    return (highest + (sums.where(counts > 0, 1) / counts.clamp(min=1)).log())[:-1]


def example_logits(logits: Tensor, batch: Batch) -> Tensor:
    return logits if batch.cu_choices is None else _pooled(logits, batch.cu_choices)


def by_record(examples: Examples, outputs: Tensor) -> Tensor:
    if not len(examples.windows):
        return outputs
    return _pooled(outputs, torch.as_tensor(cumulative(np.bincount(examples.windows))))


def text_columns(record: Texts) -> dict[str, str]:
    return dict(zip(("text", "text_pair"), record.texts, strict=False))


class Classify(Objective):
    head = "SequenceClassification"
    problem_type = "single_label_classification"
    takes_stride = True
    read = staticmethod(read_classes)
    outputs = staticmethod(logits_by_sequence)

    @staticmethod
    def labels_of(record: Texts) -> Sequence[str]:
        return [record.label]

    @classmethod
    def head_settings(cls, records: Sequence[Texts], source: TaskSource) -> dict[str, Any]:
        names = class_names([label for record in records for label in cls.labels_of(record)], source)
        return named_labels(names) | {"problem_type": cls.problem_type}

    def examples(self, records: Sequence[Texts], source: TaskSource) -> Examples:
        examples = (window_examples if source.options.windows else text_examples)(records, source, self.splitter)
        if source.labelled:
            targets = self.targets(records, source)
            examples.targets = targets if source.training or not len(examples.windows) else targets[examples.windows]
            if source.training and source.balanced:
                examples.class_weights = self.balancing_weights(targets, self.config.num_labels)
        return examples

    def targets(self, records: Sequence[Texts], source: TaskSource) -> np.ndarray:
        targets = class_numbers([(record.where, record.label) for record in records], self.label_names, source)
        if source.training and self.config.num_labels == 2:
            source.remember(positive_class=self.positive_class(targets, source))
        return targets

    def positive_class(self, gold: np.ndarray, source: TaskSource) -> int:
        """Of two, the one whose F1 is reported: the plain yes, or else the rarer. Training's choice holds later."""
        for known in (source.options.positive_class, plainly_positive(self.label_names)):
            if known is not None:
                return known
        return int((gold == 1).sum() <= (gold == 0).sum())

    @staticmethod
    def balancing_weights(targets: np.ndarray, classes: int) -> np.ndarray:
        """As scikit-learn's: every class that occurs weighs the same in all, and the mean row weighs 1."""
        counts = np.bincount(targets, minlength=classes)
        return len(targets) / np.count_nonzero(counts) / np.maximum(counts, 1)

    @staticmethod
    def loss_sum(outputs: Tensor, batch: Batch) -> Tensor:
        # Weighted targets are rows, which cross-entropy takes as it would probabilities. Slack is negative.
        targets = batch.targets if batch.targets.ndim == 1 else batch.targets.clamp(min=0)
        return class_loss_sum(example_logits(outputs, batch), targets)

    @staticmethod
    def as_trained(examples: Examples) -> Examples:
        if not len(examples.windows):
            return examples
        return replace(examples, choices=np.bincount(examples.windows), targets=examples.record_targets)

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        names = self.label_names
        for scores in (row.softmax(0).tolist() for row in by_record(examples, outputs)):
            best = max(scores)
            yield {"label": names[scores.index(best)], "score": best, "scores": dict(zip(names, scores, strict=True))}

    def decisions(self, examples: Examples, outputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """For each record, the right answer and the model's."""
        return examples.record_targets, by_record(examples, outputs).argmax(1).numpy()

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        gold, found = self.decisions(examples, outputs)
        return class_scores(gold, found, len(self.label_names), self.positive_class(gold, examples.source))

    def review(self, examples: Examples, outputs: Tensor) -> Review:
        names, (gold, found) = [*self.label_names, *examples.source.unseen_labels], self.decisions(examples, outputs)
        review, (wanted, given) = Review(names), ([names[number] for number in side] for side in (gold, found))
        review.count(wanted, given, (names[number] for number in gold[gold == found]))
        review.confusions.update(zip(wanted, given, strict=True))
        logits = by_record(examples, outputs)
        for record, label, predicted, row in zip(examples.records, wanted, given, logits, strict=True):
            if label != predicted:
                score = row.softmax(0).max().item()
                review.add_mistake(record, label=label, predicted=predicted, score=score, **text_columns(record))
        # The surest mistakes are the likeliest to be wrong labels.
        review.mistakes.sort(key=lambda mistake: -abs(mistake["score"]))
        if len(self.label_names) == 2:
            review.results["positive_class"] = names[self.positive_class(gold, examples.source)]
        return review
