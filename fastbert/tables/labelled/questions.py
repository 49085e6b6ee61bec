"""Questions about passages, from SQuAD's JSON or from a table with one question a row."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fastbert.errors import InputError, require
from fastbert.tables.labelled.columns import FLAGS, Columns
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import literal
from fastbert.tables.read.cells import label_key
from fastbert.tables.read.structured import is_json_lines, read_json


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
    for text, offset in ((text, label_key(str(offset))) for text, offset in answers):
        if text.strip() and offset.isdecimal() and passage.startswith(text, int(offset)):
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
        impossible, given = FLAGS.get(label_key(str(record.get("is_impossible")))), literal(record.get("answers"))
        answers = _answers(source, where, given or []) if source.labelled and not impossible else []
        texts = [text for text, _ in answers if text.strip()]
        unanswerable = impossible or (impossible is None and given not in (None, "") and not answers)
        if source.labelled and not texts and not unanswerable:
            source.note("questions with their answers missing, left out", where)
        else:
            yield Question(where, {"row": number, "id": id}, question, passage, texts, _span(passage, answers))
