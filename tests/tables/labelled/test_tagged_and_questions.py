"""Tagged sentences and questions."""

import json

import pytest

from fastbert.errors import InputError
from fastbert.tables.labelled.questions import read_questions
from fastbert.tables.labelled.tagged import read_sentences
from tests.finetuning import refused, source_of

SENTENCES = [(["Anna", "#"], ["B-PER", "O"]), (["北", "京"], ["B-LOC", "I-LOC"])]
SAME = {
    "tabs.conll": "Anna\tB-PER\n#\tO\n\t\n北\tB-LOC\n京\tI-LOC",
    "conll03.txt": "-DOCSTART- -X- -X- O\n\nAnna NNP B-NP B-PER\n# SYM O O\n\n\n北 NN B-NP B-LOC\n京 NN I-NP I-LOC\n",
    "windows.tsv": "\ufeff# id = 1\r\nAnna\tB-PER \r\n#\tO\t\r\n\r\n# id = 2\r\n北\tB-LOC\r\n京\tI-LOC\r\n",
    "hub.jsonl": "\n".join(json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in SENTENCES),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_sentences(save, name):
    path = save(name, SAME[name])
    assert [(found.words, found.tags) for found in read_sentences(source_of(path))] == SENTENCES
    assert [found.text for found in read_sentences(source_of(path, labelled=False))] == ["Anna #", "北京"]


def test_tuples_are_words_and_tags():
    assert [(found.words, found.tags) for found in read_sentences(source_of(SENTENCES))] == SENTENCES


def test_another_column_of_tags_holds_for_later_files(save):
    path, wanted = save("t.txt", SAME["conll03.txt"]), [["NNP", "SYM"], ["NN", "NN"]]
    training, alike, narrow = source_of(path, training=True, label="2"), source_of(path), source_of(save("n", "a O"))
    assert [found.tags for found in read_sentences(training)] == wanted
    alike.options = narrow.options = training.options
    assert [found.tags for found in read_sentences(alike)] == wanted
    with refused("training read column 2 of 4: give --label"):
        list(read_sentences(narrow))


def test_a_word_with_no_tag_is_reported(save):
    source = source_of(save("t.conll", "a\tO\n\nb\tO\nc\t\nd\tO\n"))
    assert [found.words for found in read_sentences(source)] == [["a"]]
    assert source.notes() == ["sentences that lack a tag for each word, left out: 1 (first at line 3)"]


def test_plain_text_is_split_into_words(save):
    source = source_of(save("t.txt", "Anna, in 北京.\n"), labelled=False)
    assert [found.words for found in read_sentences(source)] == [["Anna", ",", "in", "北", "京", "."]]


def test_wnut(shared_data):
    found = list(read_sentences(source_of(shared_data / "wnut17/wnut17train.conll")))
    assert (len(found), sum(len(sentence.words) for sentence in found)) == (3394, 62_730)


def test_questions_in_squads_layout_and_the_hubs(save):
    question = {"id": "q", "question": "who?"}
    answers = [{"text": "Anna", "answer_start": -1}, {"text": " Anna", "answer_start": 2}]
    squad = {"data": [{"paragraphs": [{"context": "is Anna", "qas": [question | {"answers": answers}]}]}]}
    flat = question | {"context": "is Anna", "answers": {"text": ["Anna", " Anna"], "answer_start": [-1, 2]}}
    for name, content in {"squad.json": squad, "flat.json": {"data": [flat]}, "hub.jsonl": flat}.items():
        [found] = read_questions(source_of(save(name, json.dumps(content))))
        assert found[1:] == ({"row": 0, "id": "q"}, "who?", "is Anna", ["Anna", " Anna"], (3, 7))


def test_missing_answers_are_not_taken_for_no_answer(save):
    qas = [
        {"question": "a"},
        {"question": "b", "answers": [], "is_impossible": False},
        {"question": "c", "answers": []},
    ]
    source = source_of(save("t.json", json.dumps({"data": [{"paragraphs": [{"context": "x", "qas": qas}]}]})))
    assert [found.question for found in read_questions(source)] == ["c"]
    assert source.notes() == ["questions with their answers missing, left out: 2 (first at question 1)"]


@pytest.mark.parametrize("content", ["{}", "[1]", '{"data": [{"paragraphs": [{"qas": [{}]}]}]}', '{"data": [{}]}'])
def test_other_json_is_refused(save, content):
    with pytest.raises(InputError, match=r"t\.json.*(layout|no question)"):
        list(read_questions(source_of(save("t.json", content))))
