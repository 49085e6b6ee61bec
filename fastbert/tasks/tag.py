"""A tag for each word, read from its first token."""

from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from fastbert.data.examples import Examples
from fastbert.data.tokenizer import add_prefix_space
from fastbert.model.batch import IGNORED, Batch
from fastbert.model.bert import class_loss_sum, encode, token_logits
from fastbert.tables.labelled.labels import class_names, class_numbers
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.tagged import Sentence, read_sentences
from fastbert.tables.read.cells import label_key
from fastbert.tasks.metrics import TagScheme, match_scores
from fastbert.tasks.review import NOTHING, Review
from fastbert.tasks.task import Objective, named_labels
from fastbert.tasks.word_tokens import word_examples

# A type, a start and an end: in words, or in characters where the data has spans.
Entity = tuple[str, int, int]


class Tag(Objective):
    head = "TokenClassification"
    takes_stride = True
    usual_seq_len = 128
    read = staticmethod(read_sentences)

    @staticmethod
    def labels_of(record: Sentence) -> Sequence[str]:
        return record.tags

    @staticmethod
    def split_texts(record: Sentence) -> Sequence[str]:
        return [" ".join(record.words)]

    @classmethod
    def head_settings(cls, records: Sequence[Sentence], source: TaskSource) -> dict[str, Any]:
        return named_labels(class_names([tag for record in records for tag in record.tags], source))

    def examples(self, records: Sequence[Sentence], source: TaskSource) -> Examples:
        if source.training:
            add_prefix_space(self.splitter.backend)
        examples = word_examples(records, source, self.splitter, self.label_names)
        if source.labelled:
            tags = [(record.where, tag) for record in examples.sentences for tag in record.tags]
            examples.token_labels = np.full(len(examples.inputs.ids), IGNORED)
            examples.token_labels[examples.is_read] = class_numbers(tags, self.label_names, source)
        return examples

    @staticmethod
    def outputs(model: Any, batch: Batch) -> Tensor:
        return token_logits(model, encode(model.base_model, batch.tokens, batch.rows)).float()

    @staticmethod
    def loss_sum(outputs: Tensor, batch: Batch) -> Tensor:
        return class_loss_sum(outputs, batch.token_labels)

    def _tags(self, examples: Examples, outputs: Tensor) -> list[list[str]]:
        names = self.label_names
        return _by_sentence(examples, [names[number] for number in outputs.argmax(1).tolist()])

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        scheme, certainties = TagScheme(self.label_names), _by_sentence(examples, outputs.softmax(1).amax(1).tolist())
        for record, tags, scores in zip(examples.sentences, self._tags(examples, outputs), certainties, strict=True):
            answer: dict[str, Any] = {"words": record.words, "tags": tags, "scores": scores}
            answer["offsets"] = characters = list(map(list, record.characters()))
            if scheme.marks_entities:
                answer["entities"] = list(_described(record.text, characters, scheme.entities(tags), scores))
            yield answer

    def _compared(self, examples: Examples, outputs: Tensor) -> Iterator[tuple[Sentence, set[Entity], set[Entity]]]:
        """Each sentence's right entities and the model's. Where tags mark none, each word stands for one."""
        names, numbers = [*self.label_names, *examples.source.unseen_labels], examples.token_labels[examples.is_read]
        scheme, gold = TagScheme(self.label_names), _by_sentence(examples, [names[n] for n in numbers.tolist()])
        spelled = {label_key(kind): kind for name in reversed(names) for kind, _, _ in scheme.entities([name])}
        for record, *sides in zip(examples.sentences, gold, self._tags(examples, outputs), strict=True):
            if not scheme.marks_entities:
                yield record, *({(tag, n, n + 1) for n, tag in enumerate(tags)} for tags in sides)  # type: ignore[misc]
                continue
            wanted, given = (set(scheme.entities(tags)) for tags in sides)
            if record.spans is not None:
                # By characters, so that an entity which no words can spell counts as missed.
                wanted = {(spelled.get(label_key(kind), kind), start, end) for kind, start, end in record.spans}
                given = _in_characters(record, given)
            yield record, wanted, given

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        accuracy = {"accuracy": float(np.mean(outputs.argmax(1).numpy() == examples.token_labels[examples.is_read]))}
        if not TagScheme(self.label_names).marks_entities:
            return accuracy
        counts = [(len(a & b), len(a), len(b)) for _, a, b in self._compared(examples, outputs)]
        return match_scores(*np.sum(counts, 0).tolist()) | accuracy

    def review(self, examples: Examples, outputs: Tensor) -> Review:
        review = Review()
        for record, wanted, given in self._compared(examples, outputs):
            review.count(*([kind for kind, _, _ in side] for side in (wanted, given, wanted & given)))
            gold, found = ({(start, end): kind for kind, start, end in sorted(side)} for side in (wanted, given))
            review.confusions.update((gold.get(extent, NOTHING), found.get(extent, NOTHING)) for extent in gold | found)
            if wanted != given:
                missed, extra = _quoted(record, wanted - given), _quoted(record, given - wanted)
                review.add_mistake(record, missed=missed, wrongly_found=extra, text=record.text)
        review.classes = sorted(review.wanted | review.given)
        return review


def _in_characters(sentence: Sentence, entities: set[Entity]) -> set[Entity]:
    words = sentence.characters()
    return {(kind, words[first][0], words[end - 1][1]) for kind, first, end in entities}


def _quoted(sentence: Sentence, entities: set[Entity]) -> list[list[str]]:
    """The text and the type of each, in order."""
    if sentence.spans is None:
        entities = _in_characters(sentence, entities)
    return [[sentence.text[start:end], kind] for kind, start, end in sorted(entities, key=lambda x: (x[1:], x))]


def _by_sentence(examples: Examples, values: list[Any]) -> list[list[Any]]:
    remaining = iter(values)
    return [list(islice(remaining, len(record.words))) for record in examples.sentences]


def _described(
    text: str, characters: list[list[int]], entities: list[Entity], scores: list[float]
) -> Iterator[dict[str, Any]]:
    for kind, first, end in entities:
        start_char, end_char = characters[first][0], characters[end - 1][1]
        entity = {"type": kind, "text": text[start_char:end_char], "start": first, "end": end}
        yield entity | {"start_char": start_char, "end_char": end_char, "score": fmean(scores[first:end])}
