"""An answer that is a span of a passage, or no answer."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbert.data.examples import Examples
from fastbert.model.batch import Batch
from fastbert.model.encoder import encode
from fastbert.model.heads import class_loss_sum, span_logits
from fastbert.tables.labelled.heldout import heldout_rows
from fastbert.tables.labelled.questions import Question, Window, question_examples, read_questions
from fastbert.tables.labelled.source import TaskSource
from fastbert.tasks.metrics import answer_scores
from fastbert.tasks.review import Review
from fastbert.tasks.task import Objective


class Found(NamedTuple):
    logit: float
    probability: float
    start: int = 0
    end: int = 0


class QA(Objective):
    head = "QuestionAnswering"
    takes_stride = True
    usual_seq_len = 384
    read = staticmethod(read_questions)

    @staticmethod
    def split_texts(record: Question) -> Sequence[str]:
        """Whole passages, since one question gives away the answers of others."""
        return [record.passage]

    @classmethod
    def heldout_rows(cls, records: Sequence[Question]) -> set[int]:
        """Whole passages, since one question gives away the answers of others."""
        return heldout_rows([[record.passage] for record in records], [()] * len(records))

    def examples(self, records: Sequence[Question], source: TaskSource) -> Examples:
        return question_examples(records, source, self.splitter)

    @staticmethod
    def outputs(model: Any, batch: Batch) -> Tensor:
        return span_logits(model, encode(model.base_model, batch.tokens)).float()

    @staticmethod
    def loss_sum(outputs: Tensor, batch: Batch) -> Tensor:
        return class_loss_sum(_by_sequence(outputs, batch).mT.flatten(0, 1), batch.targets.flatten()) / 2

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        options = examples.source.options
        found: list[list[tuple[Found, Found]]] = [[] for _ in examples.records]
        by_window = np.split(outputs.numpy(), examples.inputs.cu_seqlens[1:-1])
        for window, logits in zip(examples.windows, by_window, strict=True):
            found[window.question].append(_best(logits, window, options.max_answer_len))
        for record, windows in zip(examples.records, found, strict=True):
            # Windows that miss the answer all say "no answer", so only the least sure of them counts.
            best, none = max(span for span, _ in windows), min(none for _, none in windows)
            _, score, start, end = none if options.no_answer and none.logit > best.logit else best
            start, end = _whole_characters(record.passage, start, end)
            yield {"answer": record.passage[start:end], "start": start, "end": end, "score": score}

    def scores(self, examples: Examples, outputs: Tensor) -> dict[str, float]:
        answered = zip(examples.records, self.answers(examples, outputs), strict=True)
        scores = [answer_scores(answer["answer"], record.answers, record.question) for record, answer in answered]
        return dict(zip(("exact_match", "f1"), np.mean(scores, 0).tolist(), strict=True))

    def review(self, examples: Examples, outputs: Tensor) -> Review:
        review = Review()
        for record, answer in zip(examples.records, self.answers(examples, outputs), strict=True):
            if not answer_scores(answer["answer"], record.answers, record.question)[0]:
                review.add_mistake(record, answers=record.answers, predicted=answer["answer"], question=record.question)
        return review


def _by_sequence(logits: Tensor, batch: Batch) -> Tensor:
    """[sequences, max_seqlen, 2], filled out with the lowest float so that a softmax sees only its own sequence."""
    rows = batch.cu_seqlens[:-1, None] + torch.arange(batch.max_seqlen, device=logits.device)
    gathered = logits.index_select(0, rows.flatten() % len(logits)).unflatten(0, rows.shape)
    return gathered.where((rows < batch.cu_seqlens[1:, None])[..., None], torch.finfo(logits.dtype).min)


def _best(logits: np.ndarray, window: Window, longest: int) -> tuple[Found, Found]:
    """A window's best span of at most `longest` tokens, and its case for no answer."""
    length = len(window.characters)
    scores = np.concatenate([logits[:1], logits[window.position : window.position + length]])
    total = float(np.logaddexp.reduce(scores).sum())
    none = Found(float(scores[0].sum()), float(np.exp(scores[0].sum() - total)))
    if not length:
        return none._replace(logit=-np.inf), none
    longest = min(longest, length)
    ends = np.concatenate([scores[1:, 1], np.full(longest - 1, -np.inf, scores.dtype)])
    spans = scores[1:, :1] + np.lib.stride_tricks.sliding_window_view(ends, longest)
    first, more = divmod(int(spans.argmax()), longest)
    logit, start, end = float(spans[first, more]), window.characters[first, 0], window.characters[first + more, 1]
    return Found(logit, float(np.exp(logit - total)), int(start), int(end)), none


def _whole_characters(passage: str, start: int, end: int) -> tuple[int, int]:
    """BPE and Unigram tokens take in the space before them. An uncased tokenizer drops an accent that follows."""
    while 0 < end < len(passage) and unicodedata.category(passage[end]) == "Mn":
        end += 1
    start = end - len(passage[start:end].lstrip())
    return start, start + len(passage[start:end].rstrip())
