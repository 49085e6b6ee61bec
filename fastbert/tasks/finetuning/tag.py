"""A tag for each word, read from its first token. An example is a window of a sentence."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import BertForTokenClassification

from fastbert.data.labelled.tagged import Sentence, read_sentences
from fastbert.data.ragged import offsets
from fastbert.data.read.source import DataSource
from fastbert.model.batch import IGNORED, Batch
from fastbert.model.encoder import encode
from fastbert.tasks.finetuning.examples import Examples, label_settings
from fastbert.tasks.finetuning.inputs import Segments, window_starts
from fastbert.tasks.finetuning.metrics import entities, entity_scores, marks_entities


class Tag(Examples):
    model_class = BertForTokenClassification

    @staticmethod
    def read(source: DataSource) -> Iterable[Sentence]:
        return read_sentences(source)

    @classmethod
    def head_settings(cls, records: Sequence[Sentence], source: DataSource) -> dict[str, Any]:
        return label_settings((tag for record in records for tag in record.tags), source)

    def prepare(self) -> None:
        read: list[np.ndarray] = []
        self.inputs = self.splitter.inputs(self._windows(read))
        self.word_counts = np.array([len(positions) for positions in read], np.int64)
        self.word_bounds = offsets(np.array([len(record.words) for record in self.records]))
        self.gold = np.zeros(self.word_bounds[-1], np.int64)
        if self.source.labelled:
            self.gold = self.label_numbers([(record.place, tag) for record in self.records for tag in record.tags])
        self.token_labels = np.full(len(self.inputs.ids), IGNORED)
        self.token_labels[np.concatenate(read) + self.inputs.starts[:-1].repeat(self.word_counts)] = self.gold

    def _windows(self, read: list[np.ndarray]) -> Iterator[Segments]:
        """Each word is read in one window: that whose middle is nearest. `read` gets their positions."""
        room, unknown = self.splitter.room(1), [self.splitter.tokenizer.unk_token_id]
        distinct = list({word for record in self.records for word in record.words})
        # A word of nothing but control characters has no tokens, yet needs a tag.
        tokens = {word: ids or unknown for word, ids in zip(distinct, self.splitter.ids(distinct), strict=True)}
        for record in self.records:
            ids = [token for word in record.words for token in tokens[word]]
            firsts = offsets(np.array([len(tokens[word]) for word in record.words]))[:-1]
            starts = np.array(window_starts(len(ids), room, self.options.stride))
            borders = np.searchsorted(firsts, (starts[:-1] + starts[1:] + room) // 2)
            for start, own in zip(starts, np.split(firsts, borders), strict=True):
                read.append(own - start + 1)
                yield [ids[start : start + room]]

    def output_counts(self) -> np.ndarray:
        return self.word_counts

    def batch(self, numbers: np.ndarray) -> Batch:
        labels = self.token_labels[self.inputs.places(numbers)]
        rows = np.flatnonzero(labels != IGNORED)
        return self.inputs.pack(numbers, rows, len(rows), token_labels=labels[rows])

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        return model.classifier(model.dropout(encode(model.bert, batch.tokens, batch.rows))).float()

    def loss_sums(self, model: Any, batch: Batch) -> Tensor:
        return F.cross_entropy(self.outputs(model, batch), batch.token_labels, reduction="sum")[None]

    def _by_sentence(self, values: list[Any]) -> list[list[Any]]:
        return [values[start:end] for start, end in pairwise(self.word_bounds)]

    def _tags(self, logits: Tensor) -> list[list[str]]:
        names = self.label_names
        return self._by_sentence([names[number] for number in logits.argmax(1).tolist()])

    def answers(self, logits: Tensor) -> Iterator[dict[str, Any]]:
        certainties = self._by_sentence(logits.softmax(1).amax(1).tolist())
        with_entities = marks_entities(self.label_names)
        for record, tags, scores in zip(self.records, self._tags(logits), certainties, strict=True):
            answer: dict[str, Any] = {"words": record.words, "tags": tags, "scores": scores}
            yield answer | {"entities": list(_described(record, tags, scores))} if with_entities else answer

    def scores(self, logits: Tensor) -> dict[str, float]:
        names, accuracy = self.label_names, {"accuracy": float(np.mean(logits.argmax(1).numpy() == self.gold))}
        if not marks_entities(names):
            return accuracy
        spelled = zip(self.gold.tolist(), (tag for record in self.records for tag in record.tags), strict=True)
        gold = self._by_sentence([names[number] if number < len(names) else tag for number, tag in spelled])
        return entity_scores(gold, self._tags(logits)) | accuracy


def _described(sentence: Sentence, tags: list[str], scores: list[float]) -> Iterator[dict[str, Any]]:
    edges = [(0, 0)]
    for word in sentence.words:
        start = sentence.text.index(word, edges[-1][1])
        edges.append((start, start + len(word)))
    for kind, first, last in entities(tags):
        text = sentence.text[edges[first + 1][0] : edges[last][1]]
        yield {"type": kind, "text": text, "start": first, "end": last, "score": float(np.mean(scores[first:last]))}
