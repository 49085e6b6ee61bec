"""Questions about passages, from SQuAD's JSON or from a table with one question a row."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastbert.data.examples import Examples
from fastbert.data.inputs import Segments, Splitter, window_starts
from fastbert.errors import InputError, require
from fastbert.tables.labelled.columns import Columns
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.read.structured import is_json_lines, read_json

LONGEST_QUESTION = 64
# The positions that a window without the answer points to.
FIRST_TOKEN = (0, 0)


class Question(NamedTuple):
    where: str
    identity: dict[str, Any]
    question: str
    passage: str
    answers: list[str]
    """Empty if the passage holds no answer."""
    span: tuple[int, int] | None
    """The characters of the first answer that stands where the file says."""

    @property
    def content(self) -> tuple[str, ...]:
        return self.question, self.passage


class Window(NamedTuple):
    question: int
    position: int
    """Of its first token, in the sequence."""
    characters: np.ndarray
    """Where in the passage each of its tokens starts and ends."""


def _squad(source: TaskSource, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    content = read_json(path, source.settings.encoding)
    try:
        articles = content["data"] if isinstance(content, dict) else content
        records = [
            {"context": passage["context"], **question}
            for article in articles
            for passage in article.get("paragraphs", [{"context": None, "qas": [article]}])
            for question in passage["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} lacks SQuAD's layout of data, paragraphs, context and qas: {error}") from error
    id = getattr(source.settings, "id", None) or "id"
    for number, record in enumerate(records, 1):
        yield source.locate(path, f"question {record.get(id, number)}"), record | {"id": record.get(id)}


def _records(source: TaskSource) -> Iterator[tuple[str, dict[str, Any]]]:
    if source.suffix == ".json" and not is_json_lines(source.files[0], source.settings.encoding):
        return (record for path in source.files for record in _squad(source, path))
    columns = Columns(source)
    texts = columns.named(source.settings.text, "text", [["question", "context"], ["question", "passage"]])
    require(len(texts) == 2, "--text takes two columns here: the question, then the passage")
    label = columns.named([source.label] if source.label else [], "label", [["answers"]]) if source.labelled else []
    columns.settle(texts, label)
    found = dict(zip(["question", "context", "answers"], texts + label, strict=False))
    rows = columns.table.rows
    return ((row.where, columns.identity(row) | {name: row.cells[n] for name, n in found.items()}) for row in rows)


def _answers(source: TaskSource, where: str, answers: Any) -> list[tuple[str, Any]]:
    """Texts and offsets, from SQuAD's list of records or the hub's record of lists."""
    try:
        if isinstance(answers, dict):
            return list(zip(map(str, answers["text"]), answers["answer_start"], strict=True))
        return [(str(answer["text"] or ""), answer.get("answer_start")) for answer in answers]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{source.name}, {where}: each answer needs a text and an answer_start") from error


def _span(passage: str, answers: list[tuple[str, Any]]) -> tuple[int, int] | None:
    for text, offset in answers:
        if text.strip() and str(offset).isdecimal() and passage.startswith(text, int(offset)):
            return int(offset) + len(text) - len(text.lstrip()), int(offset) + len(text.rstrip())
    return None


def read_questions(source: TaskSource) -> Iterator[Question]:
    for number, (where, record) in enumerate(_records(source)):
        # A row of a table with an empty cell is still owed an answer.
        passage = "" if record["context"] is None and "row" in record else record["context"]
        require(isinstance(passage, str) and "question" in record, f"{source.name}, {where}: no question or no context")
        # Offsets count characters, so half of a surrogate pair keeps its position.
        passage = re.sub("[\ud800-\udfff]", "\ufffd", passage)
        id, question = source.text(record.get("id"), where), source.text(record["question"], where, spaces=True)
        impossible = record.get("is_impossible")
        answers = _answers(source, where, record.get("answers") or []) if source.labelled and not impossible else []
        texts = [text for text, _ in answers if text.strip()]
        unanswerable = impossible or (impossible is None and record.get("answers") is not None and not answers)
        if source.labelled and not texts and not unanswerable:
            source.note("questions with their answers missing, left out", where)
        else:
            yield Question(where, {"row": number, "id": id}, question, passage, texts, _span(passage, answers))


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
