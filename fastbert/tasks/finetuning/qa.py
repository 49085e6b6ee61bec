"""Answers that are spans of a passage. An example is the question with one window of the passage."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import BertForQuestionAnswering

from fastbert.data.labelled.questions import Question, read_questions
from fastbert.data.read.source import DataSource
from fastbert.model.batch import Batch
from fastbert.model.encoder import encode
from fastbert.tasks.finetuning.examples import Examples, spread
from fastbert.tasks.finetuning.inputs import Segments, window_starts
from fastbert.tasks.finetuning.metrics import answer_scores
from fastbert.tasks.finetuning.options import Options

LONGEST_QUESTION = 64
# The positions that a window without the answer points to.
CLS = (0, 0)


class Window(NamedTuple):
    question: int
    characters: np.ndarray
    """Where in the passage each of the window's tokens starts and ends."""
    gold: tuple[int, int]


class Found(NamedTuple):
    logit: float
    probability: float
    start: int = 0
    end: int = 0


class QA(Examples):
    model_class = BertForQuestionAnswering

    @staticmethod
    def read(source: DataSource) -> Iterable[Question]:
        return read_questions(source)

    def prepare(self) -> None:
        self.windows: list[Window] = []
        self.inputs = self.splitter.inputs(self._sequences())
        self.gold = np.array([window.gold for window in self.windows], np.int64).reshape(-1, 2)

    def _sequences(self) -> Iterator[Segments]:
        distinct = list(dict.fromkeys(record.passage for record in self.records))
        passages = {
            text: (np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2))
            for text, encoding in zip(distinct, self.splitter.encodings(distinct), strict=True)
        }
        longest = min(LONGEST_QUESTION, self.splitter.room(2) // 2)
        for number, question in enumerate(self.splitter.ids(record.question for record in self.records)):
            record = self.records[number]
            if len(question) > longest:
                self.source.note(f"questions cut short at {longest} tokens", record.place)
            question, (ids, characters) = question[:longest], passages[record.passage]
            room = self.splitter.room(2) - len(question)
            starts = window_starts(len(ids), room, self.options.stride)
            golds = [_gold(record, characters, start, room, len(question) + 2) for start in starts]
            if self._usable(record, golds):
                for start, gold in zip(starts, golds, strict=True):
                    self.windows.append(Window(number, characters[start : start + room], gold))
                    yield [question, ids[start : start + room].tolist()]

    def _usable(self, record: Question, golds: list[tuple[int, int]]) -> bool:
        """Only training needs to know where an answer stands."""
        if self.seed is None:
            if self.source.labelled and not record.answers and not self.options.no_answer:
                self.source.note("questions with no answer, which this model never says (--no_answer)", record.place)
            return True
        if record.answers and set(golds) == {CLS}:
            why = "fits in no window" if record.span else "is not at its answer_start"
            self.source.note(f"questions whose answer {why}, left out", record.place)
            return False
        return True

    def trained_options(self) -> Options:
        longest = max(self.options.max_answer_len, int(np.diff(self.gold).max()) + 1)
        return replace(self.options, no_answer=not all(r.answers for r in self.records), max_answer_len=longest)

    def output_counts(self) -> np.ndarray:
        return self.inputs.lengths

    def batch(self, numbers: np.ndarray) -> Batch:
        return self.inputs.pack(numbers, None, len(numbers), targets=self.gold[numbers])

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        return model.qa_outputs(encode(model.bert, batch.tokens)).float()

    def loss_sums(self, model: Any, batch: Batch) -> Tensor:
        logits = spread(self.outputs(model, batch), batch.cu_seqlens, batch.max_seqlen)
        return F.cross_entropy(logits.mT.flatten(0, 1), batch.targets.flatten(), reduction="sum")[None] / 2

    def _best(self, logits: np.ndarray, window: Window) -> tuple[Found, Found]:
        """A window's best span, and its case for no answer."""
        length = len(window.characters)
        scores = np.concatenate([logits[:1], logits[len(logits) - 1 - length : -1]])
        total = float(np.logaddexp.reduce(scores).sum())
        none = Found(float(scores[0].sum()), float(np.exp(scores[0].sum() - total)))
        if not length:
            return none._replace(logit=-np.inf), none
        longest = min(self.options.max_answer_len, length)
        ends = np.concatenate([scores[1:, 1], np.full(longest - 1, -np.inf, scores.dtype)])
        spans = scores[1:, :1] + np.lib.stride_tricks.sliding_window_view(ends, longest)
        first, more = divmod(int(spans.argmax()), longest)
        logit, start, end = float(spans[first, more]), window.characters[first, 0], window.characters[first + more, 1]
        return Found(logit, float(np.exp(logit - total)), int(start), int(end)), none

    def answers(self, logits: Tensor) -> Iterator[dict[str, Any]]:
        found: list[list[tuple[Found, Found]]] = [[] for _ in self.records]
        for window, rows in zip(self.windows, np.split(logits.numpy(), self.inputs.starts[1:-1]), strict=True):
            found[window.question].append(self._best(rows, window))
        for record, windows in zip(self.records, found, strict=True):
            # Windows that miss the answer all say "no answer", so only the least sure of them counts.
            best, none = max(span for span, _ in windows), min(none for _, none in windows)
            _, score, start, end = none if self.options.no_answer and none.logit > best.logit else best
            # An uncased tokenizer drops accents, which can be characters of their own.
            while 0 < end < len(record.passage) and unicodedata.category(record.passage[end]) == "Mn":
                end += 1
            yield {"id": record.id, "answer": record.passage[start:end], "start": start, "end": end, "score": score}

    def scores(self, logits: Tensor) -> dict[str, float]:
        answered = zip(self.records, self.answers(logits), strict=True)
        scores = [answer_scores(answer["answer"], record.answers, record.question) for record, answer in answered]
        return dict(zip(("exact_match", "f1"), np.mean(scores, 0).tolist(), strict=True))


def _gold(record: Question, characters: np.ndarray, start: int, room: int, shift: int) -> tuple[int, int]:
    """The positions of the answer's first and last token in the window from `start`, which stands at `shift`."""
    if record.span is None:
        return CLS
    first = int(np.searchsorted(characters[:, 1], record.span[0], "right")) - start
    last = int(np.searchsorted(characters[:, 0], record.span[1])) - 1 - start
    return (first + shift, last + shift) if 0 <= first <= last < room else CLS
