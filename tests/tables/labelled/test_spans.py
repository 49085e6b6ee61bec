"""Entities given by their characters in raw text."""

import json

import pytest

from fastbert.tables.labelled.tagged import read_sentences
from tests.finetuning import refused, source_of

TEXT = "  Ann Lee 😀 saw 北京大学."
SPANS = [(2, 9, "PER"), (16, 18, "LOC")]
TAGS = ["B-PER", "I-PER", "O", "O", "B-LOC", "I-LOC", "O", "O", "O"]


def sentences(data):
    source = source_of(data, training=True)
    return list(read_sentences(source)), source.notes()


@pytest.mark.parametrize(
    "row",
    [
        {"entities": [{"start": a, "end": b, "label": kind} for a, b, kind in SPANS]},
        {"spans": [{"start": a, "end": b, "type": kind, "text": TEXT[a:b]} for a, b, kind in SPANS]},
        {"label": SPANS},
        {"label": [{"start": a - 1, "end": b, "labels": [kind]} for a, b, kind in SPANS]},
        {"entities": {"start": [2, 16], "end": [9, 18], "label": ["PER", "LOC"]}},
    ],
)
def test_each_tools_spelling(save, row):
    [sentence], notes = sentences(save("t.jsonl", json.dumps({"text": TEXT} | row)))
    assert (sentence.text, sentence.tags, notes) == (TEXT, TAGS, [])


def test_in_a_table_and_in_spacys_tuples(save):
    for data in (save("t.csv", f'text,entities\n{TEXT},"{SPANS}"\nthe cat,[]\n'), [(TEXT, {"entities": SPANS})]):
        assert sentences(data)[0][0].tags == TAGS


def test_kana_and_hangul_are_tagged_a_character_at_a_time():
    [sentence], notes = sentences([{"text": "パリへ 서울에", "entities": [[0, 2, "A"], [4, 6, "B"]]}])
    assert (sentence.tags, notes) == (["B-A", "I-A", "O", "B-B", "I-B", "O"], [])


def test_links_names_and_tags_stay_whole_unless_an_entity_is_part_of_one():
    text = "@ann_1 saw #Paris: http://t.co/a-b, a@b.c #café"
    rest = [",", "a", "@", "b", ".", "c", "#", "café"]
    [whole], _ = sentences([{"text": text, "entities": [[0, 6, "A"]]}])
    assert whole.words == ["@ann_1", "saw", "#Paris", ":", "http://t.co/a-b", *rest] and whole.tags[:2] == ["B-A", "O"]
    [_, split], notes = sentences([{"text": "a", "entities": []}, {"text": text, "entities": [[12, 17, "B"]]}])
    assert (split.words[5:7], split.tags[5:7], notes) == (["#", "Paris"], ["O", "B-B"], [])


def test_overlaps_and_parts_of_words_are_counted():
    [sentence], notes = sentences([{"text": "Ann Lee parisian", "entities": [[0, 3, "A"], [0, 7, "B"], [8, 13, "C"]]}])
    assert (sentence.tags, len(sentence.spans), len(notes)) == (["B-B", "I-B", "B-C"], 3, 2)


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        ([0, 99, "A"], "outside the text"),
        ([3, 3, "A"], "is empty"),
        ([-1, 3, "A"], "needs a start"),
        ({"start": 0, "end": 3}, "needs a start, an end and a label"),
        ({"start": 0, "end": 2, "label": "A", "text": "Ann"}, "covers 'An'"),
    ],
)
def test_a_wrong_span_is_refused_at_its_row(span, cause):
    with refused(f"index 1: .*{cause}"):
        sentences([{"text": "Ann", "entities": []}, {"text": "Ann Lee", "entities": [span]}])
