"""An answer that is a span of a passage, or no answer."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbert.data.examples import Examples
from fastbert.data.inputs import Segments, Splitter, window_starts
from fastbert.model.batch import Batch
from fastbert.model.bert import class_loss_sum, encode, span_logits
from fastbert.tables.labelled.questions import Question, read_questions
from fastbert.tables.labelled.source import TaskSource
from fastbert.tasks.metrics import answer_scores
from fastbert.tasks.review import Review
from fastbert.tasks.task import Objective

LONGEST_QUESTION = 64
# The positions that a window without the answer points to.
FIRST_TOKEN = (0, 0)


class Window(NamedTuple):
    question: int
    position: int
    """Of its first token, in the sequence."""
    characters: np.ndarray
    """Where in the passage each of its tokens starts and ends."""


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


def question_examples(records: Sequence[Question], source: TaskSource, splitter: Splitter) -> Examples:
    """An example is a question with one window of its passage. Its target is the answer's first and last position."""
    distinct = list(dict.fromkeys(record.passage for record in records))
    passages = {
        passage: (np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2))
        for passage, encoding in zip(distinct, splitter.encodings(distinct), strict=True)
    }
    longest, specials = min(LONGEST_QUESTION, splitter.room(2) // 2), splitter.specials_before(1, 2)
    windows: list[Window] = []
    targets: list[tuple[int, int]] = []

    def sequences() -> Iterator[Segments]:
        for number, question in enumerate(splitter.truncated_ids([record.question for record in records])):
            record = records[number]
            ids, characters = passages[record.passage]
            if len(question) > max(longest, splitter.room(2) - len(ids)):
                source.note(f"questions cut short at {longest} tokens", record.where)
                question = splitter.truncated(question, longest)
            room, position = splitter.room(2) - len(question), specials + len(question)
            starts = window_starts(len(ids), room, source.options.stride)
            found = [_target(record, characters, start, room, position) for start in starts]
            if _usable(record, found, source):
                targets.extend(found)
                for start in starts:
                    windows.append(Window(number, position, characters[start : start + room]))
                    yield [question, ids[start : start + room].tolist()]

    inputs, spans = splitter.inputs(sequences()), np.array(targets, np.int64).reshape(-1, 2)
    longest_answer = max(source.options.max_answer_len, int(np.diff(spans).max(initial=0)) + 1)
    source.remember(no_answer=not all(record.answers for record in records), max_answer_len=longest_answer)
    return Examples(records, source, inputs, targets=spans if source.labelled else None, windows=windows)


def _target(record: Question, characters: np.ndarray, start: int, room: int, position: int) -> tuple[int, int]:
    """In the window from the passage's token `start`, which stands at `position`."""
    if record.span is None:
        return FIRST_TOKEN
    first = int(np.searchsorted(characters[:, 1], record.span[0], "right")) - start
    last = int(np.searchsorted(characters[:, 0], record.span[1])) - 1 - start
    return (first + position, last + position) if 0 <= first <= last < room else FIRST_TOKEN


def _usable(record: Question, targets: list[tuple[int, int]], source: TaskSource) -> bool:
    """Only training needs to know where an answer stands."""
    if source.training and record.answers and set(targets) == {FIRST_TOKEN}:
        why = "fits in no window" if record.span else "is not at its answer_start"
        source.note(f"questions whose answer {why}, left out", record.where)
        return False
    if source.labelled and not (source.training or record.answers or source.options.no_answer):
        source.note("questions with no answer, which this model never says (--no_answer)", record.where)
    return True
