"""Questions about passages, from SQuAD's JSON or from a table with one question a row."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastbert.data.labelled.columns import Columns
from fastbert.data.labelled.texts import cell_text, fits
from fastbert.data.read.files import extension
from fastbert.data.read.source import DataSource
from fastbert.data.read.tables import read_json, read_table
from fastbert.errors import InputError, require


class Question(NamedTuple):
    place: str
    id: str
    question: str
    passage: str
    answers: list[str]
    """Empty if the passage holds no answer."""
    span: tuple[int, int] | None
    """The characters of the first answer that stands where the file says."""


def _squad(source: DataSource) -> Iterator[tuple[str, dict[str, Any]]]:
    content = read_json(source)
    try:
        articles = content["data"] if isinstance(content, dict) else content
        records = [
            {"context": passage["context"], **question}
            for article in articles
            for passage in article.get("paragraphs", [{"context": None, "qas": [article]}])
            for question in passage["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{source.path} lacks SQuAD's layout of data, paragraphs, context and qas: {error}") from error
    return ((f"question {record.get('id', number)}", record) for number, record in enumerate(records, 1))


def _rows(source: DataSource) -> Iterator[tuple[str, dict[str, Any]]]:
    table = read_table(source, ("question", "context", "passage"))
    source.require_examples(len(table.sample))
    columns = Columns(source, table)
    texts = columns.named(source.settings.text, [["question", "context"], ["question", "passage"]], "--text")
    require(len(texts) == 2, "--text takes two columns here: the question, then the passage")
    found = dict(zip(["question", "context", "id"], texts + columns.first_of([["id"]], "--text"), strict=False))
    if source.labelled:
        found["answers"] = columns.named([source.label] if source.label else [], [["answers"]], "--label")[0]
    rows = (row for row in table.rows if fits(source, row, len(table.names)))
    return ((place, {name: cells[column] for name, column in found.items()}) for place, cells in rows)


def _answers(source: DataSource, place: str, answers: Any) -> list[tuple[str, Any]]:
    """Texts and offsets, from SQuAD's list of records or the hub's record of lists."""
    try:
        if isinstance(answers, dict):
            return list(zip(map(str, answers["text"]), answers["answer_start"], strict=True))
        return [(str(answer["text"] or ""), answer.get("answer_start")) for answer in answers]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{source.path}, {place}: each answer needs a text and an answer_start") from error


def _span(passage: str, answers: list[tuple[str, Any]]) -> tuple[int, int] | None:
    for text, offset in answers:
        if text.strip() and str(offset).isdecimal() and passage.startswith(text, int(offset)):
            return int(offset) + len(text) - len(text.lstrip()), int(offset) + len(text.rstrip())
    return None


def read_questions(source: DataSource) -> Iterator[Question]:
    for place, record in _squad(source) if extension(source.path) == ".json" else _rows(source):
        passage = record["context"]
        require(isinstance(passage, str) and "question" in record, f"{source.path}, {place}: no question or no context")
        # Offsets count characters, so half of a surrogate pair keeps its place.
        passage = re.sub("[\ud800-\udfff]", "\ufffd", passage)
        id, question = (cell_text(record.get(name), source, place) for name in ("id", "question"))
        impossible = record.get("is_impossible")
        answers = _answers(source, place, record.get("answers") or []) if source.labelled and not impossible else []
        texts = [text for text, _ in answers if text.strip()]
        unanswerable = impossible or (impossible is None and record.get("answers") is not None and not answers)
        if source.labelled and not texts and not unanswerable:
            source.note("questions with their answers missing, left out", place)
        else:
            yield Question(place, id, question, passage, texts, _span(passage, answers))
