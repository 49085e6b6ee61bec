"""Tasks that read the [CLS] row of a text or a pair: classes and numbers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import BertForSequenceClassification

from fastbert.data.labelled.labels import with_numbers
from fastbert.data.labelled.texts import Texts, read_texts
from fastbert.data.read.source import DataSource
from fastbert.model.batch import Batch
from fastbert.model.encoder import encode
from fastbert.model.heads import sequence_logits
from fastbert.tasks.finetuning.examples import Examples, label_settings, named_labels
from fastbert.tasks.finetuning.metrics import class_scores, correlations


class Classify(Examples):
    model_class: ClassVar[Any] = BertForSequenceClassification

    @staticmethod
    def read(source: DataSource) -> Iterable[Texts]:
        return read_texts(source)

    @classmethod
    def head_settings(cls, records: Sequence[Texts], source: DataSource) -> dict[str, Any]:
        labels = label_settings((record.label for record in records), source)
        return labels | {"problem_type": "single_label_classification"}

    def prepare(self) -> None:
        self.inputs = self.whole_texts()
        self.gold = self.targets() if self.source.labelled else np.zeros(len(self.records), np.int64)

    def targets(self) -> np.ndarray:
        return self.label_numbers([(record.place, record.label) for record in self.records])

    def batch(self, numbers: np.ndarray) -> Batch:
        return self.inputs.pack(numbers, self.inputs.first_rows(numbers), len(numbers), targets=self.gold[numbers])

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        # Rows beyond one for each sequence are slack.
        first_rows = encode(model.bert, batch.tokens, batch.rows)[: len(batch.cu_seqlens) - 1]
        return sequence_logits(model, first_rows).float()

    def loss_sums(self, model: Any, batch: Batch) -> Tensor:
        return F.cross_entropy(self.outputs(model, batch), batch.targets, reduction="sum")[None]

    def answers(self, logits: Tensor) -> Iterator[dict[str, Any]]:
        names, independent = self.label_names, self.config.problem_type == "multi_label_classification"
        for scores in (logits.sigmoid() if independent else logits.softmax(1)).tolist():
            best = max(scores)
            yield {"label": names[scores.index(best)], "score": best, "scores": dict(zip(names, scores, strict=True))}

    def scores(self, logits: Tensor) -> dict[str, float]:
        return class_scores(self.gold, logits.argmax(1).numpy(), self.config.num_labels)


class Regress(Classify):
    @staticmethod
    def read(source: DataSource) -> Iterable[Texts]:
        return with_numbers(source, list(read_texts(source))) if source.labelled else read_texts(source)

    @classmethod
    def head_settings(cls, records: Sequence[Texts], source: DataSource) -> dict[str, Any]:
        return named_labels(["score"]) | {"problem_type": "regression"}

    def targets(self) -> np.ndarray:
        return np.array([float(record.label) for record in self.records])

    def loss_sums(self, model: Any, batch: Batch) -> Tensor:
        return F.mse_loss(self.outputs(model, batch)[:, 0], batch.targets, reduction="sum")[None]

    def answers(self, logits: Tensor) -> Iterator[dict[str, Any]]:
        return ({"score": score} for score in logits.squeeze(1).tolist())

    def scores(self, logits: Tensor) -> dict[str, float]:
        return correlations(self.gold, logits[:, 0].double().numpy())
