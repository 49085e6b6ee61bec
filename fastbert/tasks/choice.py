"""Multiple choice: an example is a prompt paired with each of its choices, and one softmax runs over the pairs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbert.data.examples import Examples, text_examples
from fastbert.model.batch import IGNORED, Batch
from fastbert.model.bert import class_loss_sum
from fastbert.tables.labelled.choices import read_choices
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts
from fastbert.tasks.classify import logits_by_sequence
from fastbert.tasks.review import Review
from fastbert.tasks.task import Objective, named_labels


class Choice(Objective):
    head = "MultipleChoice"
    read = staticmethod(read_choices)
    outputs = staticmethod(logits_by_sequence)

    @classmethod
    def head_settings(cls, records: Sequence[Texts], source: TaskSource) -> dict[str, Any]:
        return named_labels(["score"])

    def examples(self, records: Sequence[Texts], source: TaskSource) -> Examples:
        examples = text_examples(records, source, self.splitter, choices=True)
        if source.labelled:
            examples.targets = np.array([int(record.label) for record in records], np.int64)
        return examples

    @staticmethod
    def loss_sum(outputs: Tensor, batch: Batch) -> Tensor:
        # Each example gets a row of all the batch's logits, with the other examples' ruled out.
        logits, starts, ends = outputs.T, batch.cu_choices[:-1], batch.cu_choices[1:]
        numbers = torch.arange(logits.shape[1], device=logits.device)
        own = logits.where((starts[:, None] <= numbers) & (numbers < ends[:, None]), torch.finfo(logits.dtype).min)
        return class_loss_sum(own, (starts + batch.targets).where(batch.targets != IGNORED, IGNORED))

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        for record, logits in zip(examples.records, outputs[:, 0].split(examples.read_counts.tolist()), strict=True):
            scores = logits.softmax(0).tolist()
            best = int(np.argmax(scores))
            yield {"label": best, "choice": record.texts[1 + best], "score": scores[best], "scores": scores}

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        found = np.array([answer["label"] for answer in self.answers(examples, outputs)])
        return {"accuracy": float(np.mean(found == examples.targets))}

    def review(self, examples: Examples, outputs: Tensor) -> Review:
        review = Review()
        for record, answer in zip(examples.records, self.answers(examples, outputs), strict=True):
            if answer["label"] != int(record.label):
                right = record.texts[1 + int(record.label)]
                review.add_mistake(record, label=right, predicted=answer["choice"], text=record.texts[0])
        return review
