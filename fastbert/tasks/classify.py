"""A class for a text or a pair, read from its first token."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fastbert.data.labelled.examples import Examples, text_examples
from fastbert.data.labelled.labels import class_names, class_numbers, read_classes
from fastbert.data.labelled.source import TaskSource
from fastbert.data.labelled.texts import Texts
from fastbert.model.batch import Batch
from fastbert.model.encoder import encode
from fastbert.model.heads import class_loss_sum, sequence_logits
from fastbert.tasks.metrics import class_scores
from fastbert.tasks.task import Objective, first_rows, named_labels


def logits_by_sequence(model: Any, batch: Batch) -> Tensor:
    return sequence_logits(model, first_rows(encode(model.base_model, batch.tokens, batch.rows), batch)).float()


class Classify(Objective):
    head = "SequenceClassification"
    read = staticmethod(read_classes)
    outputs = staticmethod(logits_by_sequence)

    @staticmethod
    def head_settings(records: Sequence[Texts], source: TaskSource) -> dict[str, Any]:
        names = class_names([record.label for record in records], source)
        return named_labels(names) | {"problem_type": "single_label_classification"}

    def examples(self, records: Sequence[Texts], source: TaskSource) -> Examples:
        examples = text_examples(records, source, self.splitter)
        if source.labelled:
            labels = [(record.where, record.label) for record in records]
            examples.targets = class_numbers(labels, self.label_names, source)
        return examples

    @staticmethod
    def loss_sums(model: Any, batch: Batch) -> Tensor:
        return class_loss_sum(logits_by_sequence(model, batch), batch.targets)[None]

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        names, independent = self.label_names, self.config.problem_type == "multi_label_classification"
        for scores in (outputs.sigmoid() if independent else outputs.softmax(1)).tolist():
            best = max(scores)
            yield {"label": names[scores.index(best)], "score": best, "scores": dict(zip(names, scores, strict=True))}

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        return class_scores(examples.targets, outputs.argmax(1).numpy(), self.config.num_labels)
