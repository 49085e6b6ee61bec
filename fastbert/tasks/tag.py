"""A tag for each word, read from its first token."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from fastbert.data.labelled.examples import Examples
from fastbert.data.labelled.labels import class_names, class_numbers
from fastbert.data.labelled.source import TaskSource
from fastbert.data.labelled.tagged import Sentence, read_sentences, word_examples
from fastbert.model.batch import IGNORED, Batch
from fastbert.model.encoder import encode
from fastbert.model.heads import class_loss_sum, token_logits
from fastbert.tasks.metrics import TagScheme
from fastbert.tasks.task import Objective, named_labels


class Tag(Objective):
    head = "TokenClassification"
    read = staticmethod(read_sentences)

    @staticmethod
    def head_settings(records: Sequence[Sentence], source: TaskSource) -> dict[str, Any]:
        return named_labels(class_names([tag for record in records for tag in record.tags], source))

    def examples(self, records: Sequence[Sentence], source: TaskSource) -> Examples:
        examples = word_examples(records, source, self.splitter)
        if source.labelled:
            tags = [(record.where, tag) for record in records for tag in record.tags]
            examples.token_labels = np.full(len(examples.inputs.ids), IGNORED)
            examples.token_labels[examples.is_read] = class_numbers(tags, self.label_names, source)
        return examples

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        return token_logits(model, encode(model.base_model, batch.tokens, batch.rows)).float()

    def loss_sums(self, model: Any, batch: Batch) -> Tensor:
        return class_loss_sum(self.outputs(model, batch), batch.token_labels)[None]

    def _tags(self, examples: Examples, outputs: Tensor) -> list[list[str]]:
        names = self.label_names
        return _by_sentence(examples, [names[number] for number in outputs.argmax(1).tolist()])

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        scheme, certainties = TagScheme(self.label_names), _by_sentence(examples, outputs.softmax(1).amax(1).tolist())
        for record, tags, scores in zip(examples.records, self._tags(examples, outputs), certainties, strict=True):
            answer: dict[str, Any] = {"words": record.words, "tags": tags, "scores": scores}
            if scheme.marks_entities:
                answer["entities"] = list(_described(record, scheme.entities(tags), scores))
            yield answer

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        names, numbers = self.label_names, examples.token_labels[examples.is_read]
        scheme, accuracy = TagScheme(names), {"accuracy": float(np.mean(outputs.argmax(1).numpy() == numbers))}
        if not scheme.marks_entities:
            return accuracy
        spelled = zip(numbers.tolist(), (tag for record in examples.records for tag in record.tags), strict=True)
        gold = _by_sentence(examples, [names[number] if number < len(names) else tag for number, tag in spelled])
        return scheme.scores(gold, self._tags(examples, outputs)) | accuracy


def _by_sentence(examples: Examples, values: list[Any]) -> list[list[Any]]:
    remaining = iter(values)
    return [list(islice(remaining, len(record.words))) for record in examples.records]


def _described(
    sentence: Sentence, entities: list[tuple[str, int, int]], scores: list[float]
) -> Iterator[dict[str, Any]]:
    characters = sentence.characters()
    for kind, first, end in entities:
        text = sentence.text[characters[first][0] : characters[end - 1][1]]
        yield {"type": kind, "text": text, "start": first, "end": end, "score": float(np.mean(scores[first:end]))}
