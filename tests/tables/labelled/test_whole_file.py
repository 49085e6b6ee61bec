"""What a file means does not hang on its first rows, on one stray cell, or on the tool that wrote it."""

import csv
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbert.data.corpus.prose import Prose
from fastbert.data.settings import ReadSettings
from fastbert.tasks.setup import OBJECTIVES
from tests.finetuning import refused, source_of

TAGS = ["billing", "login", "crash", "refund"]
SETS = [[a] for a in TAGS] + [[a, b] for a in TAGS for b in TAGS if a != b]


def records(task, data, training=True, **flags):
    return list(OBJECTIVES[task].read(source_of(data, training=training, **flags)))


def labels(task, data, **flags):
    return [record.label for record in records(task, data, **flags)]


def tagged(data, **flags):
    return [(record.words, record.tags) for record in records("tag", data, **flags)]


def table(header, rows):
    csv.writer(text := io.StringIO()).writerows([header.split(","), *rows])
    return text.getvalue()


def column(cells, name="label"):
    return table(f"text,{name}", [(f"the cat {n}", cell) for n, cell in enumerate(cells)])


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def test_a_comma_and_a_zero_are_two_labels(save):
    source = source_of(path := save("t.csv", column(["3,0", "0,3", "3", "0", "1,0", "3.0"])))
    source.model_labels = list("0123")
    wanted = [["3", "0"], ["0", "3"], ["3"], ["0"], ["1", "0"], ["3.0"]]
    assert [record.label for record in OBJECTIVES["multilabel"].read(source)] == labels("multilabel", path) == wanted
    with refused("line 4: '3,0' looks like several labels"):
        labels("classify", save("t.csv", column(["3", "0", "3,0"])))


@pytest.mark.parametrize(("usual", "stray"), [",;", ",|", ";,", "|;", " ,", "/;", ",\N{IDEOGRAPHIC COMMA}"], ids=ascii)
def test_one_stray_separator_is_named(save, usual, stray):
    cells = [usual.join(own) for own in SETS * 20]
    assert labels("multilabel", save("t.csv", column(cells))) == SETS * 20
    with refused("line 322: labels are joined by both"):
        labels("multilabel", save("t.csv", column([*cells, stray.join(TAGS[:2])])))


@pytest.mark.parametrize(("mark", "name"), [("|", "food, drink"), (",", "R&D; other"), (";", "a|b")])
def test_another_mark_may_stand_inside_a_name(save, mark, name):
    sets = [*SETS, [name], [name, "login"]]
    assert labels("multilabel", save("t.csv", column(map(mark.join, sets)))) == sets


@given(st.randoms(use_true_random=False))
def test_a_key_counts_wherever_it_first_stands(draw):
    keys = ["bug", "login"] * 150
    keys.insert(draw.randrange(301), "refund")
    rows = [{"text": f"report {n}", key: 1} for n, key in enumerate(keys)]
    assert labels("multilabel", rows) == [[key] for key in keys]


def test_a_key_or_a_column_in_a_later_shard(save):
    shards = [save(f"{key}.jsonl", lines([{"text": "a cat", key: 1}])) for key in TAGS]
    assert labels("multilabel", shards) == [[key] for key in TAGS]
    source = source_of([save("a.csv", "text,a,b\nx y,1,0"), save("b.csv", "text,a,b,c\ny z,0,0,1")])
    list(OBJECTIVES["multilabel"].read(source))
    assert "columns that the first file lacks, left out: 1 (first at b.csv, 'c')" in source.notes()


def test_columns_that_fill_late(save):
    rows = [(f"a short note {n}", f"the full story {n}" * (n >= 250)) for n in range(900)]
    with refused("not clear which column holds the text"):
        records("classify", save("t.csv", table("note,story", rows)), labelled=False, header=True)
    rows = [(f"the cat {n}", "xy"[n % 2], "up" * (n >= 250)) for n in range(300)]
    with refused("not clear which column holds the label"):
        labels("classify", save("t.csv", table("text,batch,mood", rows)))
    rows = [{"text": "Ann sat"}] * 250 + [{"text": "Ann ran", "id": 7}]
    assert records("classify", rows, labelled=False)[-1].identity == {"row": 250, "id": 7}


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_spans_that_begin_late(save, name):
    spans = [None] * 250 + [[[0, 3, "PER"]]]
    rows = [{"text": "Ann sat"} | ({"entities": own} if own else {}) for own in spans]
    content = lines(rows) if "json" in name else table("text,entities", [("Ann sat", own or []) for own in spans])
    assert tagged(save(name, content))[-2:] == [(["Ann", "sat"], ["O", "O"]), (["Ann", "sat"], ["B-PER", "O"])]


@pytest.mark.parametrize(
    "values",
    [[(n + 0.5) / 200 for n in range(200)], [0, 0.2, 0.8, 1], [f"{n}%" for n in range(30)], [n / 4 for n in range(21)]],
)
@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_scores_are_no_classes(task, values):
    with refused("--task regress"):
        labels(task, [{"text": f"the cat {n}", "label": value} for n, value in enumerate(values * 3)])


def test_scattered_whole_numbers_are_scores_and_ids_from_0_are_classes(save):
    with refused("--task regress"):
        labels("classify", path := save("t.csv", column(range(5, 2000, 37))))
    assert (
        len(labels("classify", path, no_label=[""])) == len(labels("classify", save("u.csv", column(range(54))))) == 54
    )


def test_half_stars_are_classes_and_so_is_all_that_is_listed(save):
    stars, quarters = [f"{n / 2:g}" for n in range(1, 11)], [f"{n / 4:g}" for n in range(30)]
    assert labels("classify", save("t.csv", column(stars))) == stars
    assert labels("classify", save("t.csv", column(quarters)), label_names=quarters) == quarters


@pytest.mark.parametrize("stray", ["inf", "about 1", "$"])
def test_one_word_among_numbers_is_named(save, stray):
    path = save("t.csv", column([0, 1] * 10 + [stray]))
    with refused(r"line 22: .* is unlike the other labels"):
        labels("classify", path)
    assert (
        len(labels("classify", path, no_label=[stray])) == 20 and labels("classify", path, no_label=[""])[-1] == stray
    )


def test_what_spreadsheets_add(save):
    assert labels("regress", save("t.csv", "text,score\na cat,1\na dog,2\nTotal,3\n")) == ["1", "2"]
    assert labels("multilabel", save("t.csv", "text,a,b\na cat,1E+00,0E+00\na dog,0E+00,1E+00")) == [["a"], ["b"]]
    with refused(r"line 2: the point in '1\.200' may mark thousands"):
        labels("regress", save("t.csv", column(["1.200", "350"])))
    for fine in (["3.800", "5.000"], ["1.200", "350", "0.5"], ["4.125", "3"]):
        assert labels("regress", save("t.csv", column(fine))) == fine


def test_choices_count_in_the_order_of_their_names(save):
    [record] = records("choice", save("t.csv", "label,ending1,ending0,prompt\n0,second,first,The cat sat\n"))
    assert record.texts == ["The cat sat", "first", "second"] and record.label == "0"


def test_a_datasets_transform_is_honoured():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "so", "yes"]))
    data = datasets.Dataset.from_dict({"text": ["a fine film", "a film"], "label": [2, 0]}, features)
    upper = data.with_transform(lambda rows: rows | {"text": list(map(str.upper, rows["text"]))})
    assert [(*x.texts, x.label) for x in records("classify", upper)] == [("A FINE FILM", "yes"), ("A FILM", "no")]
    binary = data.with_transform(lambda rows: rows | {"label": [min(label, 1) for label in rows["label"]]})
    assert labels("classify", binary) == ["1", "0"]
    assert source_of(upper).fingerprint() != source_of(data).fingerprint()


@pytest.mark.parametrize("name", ["t.conllu", "t.txt"])
def test_conllu(cases, save, name):
    path, words = save(name, (cases / "exports/small.conllu").read_bytes()), ["Ann", "ca", "n't", "go"]
    assert tagged(path) == [(words, ["PROPN", "AUX", "PART", "VERB"])] * 2
    assert [record.words for record in records("tag", path, labelled=False)] == [words] * 2


def test_a_table_of_ten_columns_is_no_conllu(save):
    rows = ["id\ttext" + "\tx" * 8, *(f"{n}\tAnn sat" + "\tx" * 8 for n in (1, 2, 3))]
    assert [x.words for x in records("tag", save("t.tsv", "\n".join(rows)), labelled=False)] == [["Ann", "sat"]] * 3


def test_conll_files_of_other_shapes(save):
    wanted = [(["Ann", "saw", "7", "cats"], ["B-PER", "O", "O", "O"])] * 5

    def written(line, top=""):
        rows = (
            "".join(line.format(n=n, word=w, tag=t) + "\n" for n, (w, t) in enumerate(zip(*x, strict=True), 1))
            for x in wanted
        )
        return save("t.txt", top + "\n".join(rows))

    for line in ("{n}\t{word}\t{tag}", '"{word}" "{tag}"'):
        assert tagged(written(line)) == wanted
    assert tagged(written("{word}\t{tag}", "# newdoc id = 1\n")) == wanted
    assert tagged(written("{n}\t{word}\t{tag}\tO", "#\tsource\n"), label="3") == wanted
    for line, columns in (("{tag}\t{word}", "1, not 2"), ("{word}\t{tag}\tchecked", "2, not 3")):
        with refused(f"the tags seem to be in column {columns}"):
            tagged(written(line))
    assert tagged(written("{tag}\t{word}"), text=["2"], label="1") == wanted
    with refused("line 1: 'tag' is unlike the other labels"):
        tagged(written("{word}\t{tag}", "word\ttag\n"))
    assert tagged(save("t.csv", table("tokens,ner_tags", wanted))) == wanted


def test_rejected_annotations_are_not_learnt(cases):
    source = source_of(cases / "exports/prodigy_ner.jsonl", training=True)
    assert {tag for record in OBJECTIVES["tag"].read(source) for tag in record.tags} == {"O", "B-LOC"}
    assert source.notes()[0].startswith("rows that the annotator rejected or skipped, left out: 10")
    path = cases / "exports/prodigy_choice.jsonl"
    rows = list(map(json.loads, path.read_text().splitlines()))
    wanted = [row["accept"][0] for row in rows if row["answer"] == "accept"]
    assert labels("classify", path) == wanted and len(wanted) < len(rows)
    assert len(records("classify", path, labelled=False)) == len(rows)
    assert labels("classify", [{"text": "a paper", "answer": x} for x in ("accept", "reject")]) == ["accept", "reject"]


@pytest.mark.parametrize(("key", "no", "yes"), [("answer", "Reject", "accept"), ("was_cancelled", True, False)])
def test_a_verdict_holds_in_every_task_and_for_one_span(key, no, yes):
    rows = [{"text": "Ann sat", "labels": [label], key: verdict} for label, verdict in (("A", no), ("B", yes))]
    assert labels("multilabel", rows) == [["B"]]
    spans = [{"start": 0, "end": 3, "label": "A"}, {"start": 4, "end": 7, "label": "B", "answer": "reject"}]
    assert tagged([{"text": "Ann sat", "entities": spans, key: x} for x in (no, yes)]) == [
        (["Ann", "sat"], ["B-A", "O"])
    ]


def test_an_answer_is_not_lost_to_its_spelling(save):
    question = {"question": "who", "answers": [{"text": "Ann", "answer_start": 0.0}], "is_impossible": "false"}
    squad = {"data": [{"paragraphs": [{"context": "Ann sat", "qas": [question]}]}]}
    rows = table("question,context,answers", [("who", "Ann sat", question["answers"]), ("why", "Ann sat", "")])
    for path in (save("t.json", json.dumps(squad)), save("t.csv", rows)):
        assert [(record.answers, record.span) for record in records("qa", path)] == [(["Ann"], (0, 3))]


def test_label_studios_full_export_names_the_one_to_use(cases):
    with refused("JSON-MIN"):
        tagged(path := cases / "exports/label_studio.json")
    least = [x["data"] | {"label": [x["annotations"][0]["result"][0]["value"]]} for x in json.loads(path.read_text())]
    assert labels("multilabel", [{"text": "a", "label": x} for x in ({"choices": TAGS}, "login")]) == [TAGS, ["login"]]
    assert {tuple(tags) for _, tags in tagged(least)} == {("O", "O", "B-LOC", "O", "O")}


def test_offsets_in_utf16_units(cases):
    wanted = {("O", "O", "O", "B-LOC", "O", "O")}
    rows = list(map(json.loads, (cases / "exports/utf16.jsonl").read_text().splitlines()))
    in_characters = [row | {"label": [[a - 2, b - 2, kind] for a, b, kind in row["label"]]} for row in rows]
    assert {tuple(tags) for _, tags in tagged(rows)} == {tuple(tags) for _, tags in tagged(in_characters)} == wanted
    [record] = records(
        "tag", [{"text": "😀北京😀好", "label": [{"start": 2, "end": 6, "text": "北京😀", "label": "A"}]}]
    )
    assert record.spans == [("A", 1, 4)]


def test_a_list_of_one_label_is_a_class(cases, save):
    assert labels("classify", cases / "exports/one_label_lists.jsonl")[:2] == ["sport", "food"]
    assert labels("classify", save("t.csv", column([["sport"], [], ["food"]]))) == ["sport", "food"]


def test_a_workbook(cases, save):
    path = cases / "exports/sheet.xlsx"
    found = [(*record.texts, record.label) for record in records("classify", path)]
    assert found[:2] == [("a fine day 0", "0"), ("a fine day 1", "1")]
    assert list(filter(None, Prose(path, ReadSettings()).paragraphs())) == [text for text, _ in found]
    with refused("expected 'ner_tags'"):
        tagged(path)
    with zipfile.ZipFile(path) as one, zipfile.ZipFile(twice := save("two.xlsx", ""), "w") as two:
        for name in one.namelist():
            second = b'<sheet xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships" '
            two.writestr(
                name, one.read(name).replace(b"</sheets>", second + b'name="B" sheetId="2" r:id="rId1"/></sheets>')
            )
    with refused(r"several sheets, \['Sheet', 'B'\]"):
        labels("classify", twice)
