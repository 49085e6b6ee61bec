"""Which columns of a table are its texts and its label."""

import pytest

from fastbert.errors import InputError
from fastbert.tasks.setup import OBJECTIVES
from tests.finetuning import source_of


def read(source, task="classify"):
    return [(*row.texts, row.label) for row in OBJECTIVES[task].read(source)]


def test_columns_with_names_of_their_own_or_none(save):
    rows = [("Good, the café", "pos"), ("It is bad", "neg"), ("So so; fine", "pos")]
    body = "".join(f"{text}\t{label}\n" for text, label in rows)
    assert read(source_of(save("a.tsv", body))) == read(source_of(rows)) == rows
    assert read(source_of(save("b.tsv", f"What they wrote\tMood\n{body}"), header=True)) == rows


def test_tuples_are_texts_and_then_a_label():
    for rows in ([("good", "1"), ("bad", "0")], [("is it good", "yes", "1"), ("is it bad", "no", "0")]):
        assert read(source_of(rows)) == rows
    rows = [("it is good", "up"), ("it is bad", "down")]
    assert read(source_of([row[::-1] for row in rows])) == rows
    assert read(source_of([(7, text) for text, _ in rows], labelled=False)) == [(text, "") for text, _ in rows]


def test_numbered_columns_hold_for_later_tables():
    rows = [("the first one", "a second one", "x", "up"), ("the third one", "a fourth one", "y", "down")]
    training, later = source_of(rows, training=True, text=["2"], label="4"), source_of(rows)
    wanted = read(training)
    later.options = training.options
    assert read(later) == wanted == [("a second one", "up"), ("a fourth one", "down")]


def test_cola_has_no_header(save):
    path = save("train.tsv", "gj04\t1\t\tThe cat sat.\ngj04\t0\t*\tSat cat the.\ncj99\t1\t\tA dog ran.\n")
    assert read(source_of(path)) == [("The cat sat.", "1"), ("Sat cat the.", "0"), ("A dog ran.", "1")]


@pytest.mark.parametrize(
    "header",
    ["id\tqid1\tquestion1\tquestion2\tis_duplicate", "index\tx\tquestion\tsentence\tlabel"],
    ids=["QQP", "QNLI"],
)
def test_glue_pairs(save, header):
    path = save("train.tsv", f"{header}\n0\t7\tWho is it?\tIt is Anna.\t1\n")
    assert read(source_of(path)) == [("Who is it?", "It is Anna.", "1")]


@pytest.mark.parametrize(
    ("name", "task", "rows", "texts"),
    [
        ("glue/MRPC/train.tsv", "classify", 3668, 2),
        ("glue/SST-2/dev.tsv", "classify", 872, 1),
        ("glue/STS-B/train.tsv", "regress", 5749, 2),
        ("glue/MNLI-sample/train.tsv", "classify", 48, 2),
        ("chnsenticorp/train.tsv", "classify", 9600, 1),
        ("swag/train_sample.csv", "choice", 91, 5),
        ("codah/full_data.tsv", "choice", 2776, 5),
    ],
)
def test_published_files_lose_no_row(shared_data, name, task, rows, texts):
    found = read(source_of(shared_data / name), task)
    assert len(found) == rows and {len(row) for row in found} == {texts + 1}


def test_columns_by_name_or_number_and_a_list_of_them_when_unclear(save):
    path = save("t.csv", "title,body,mood,city\nA fine day,We sat there,up,Rome\nA bad day,We ran off,down,Oslo\n")
    with pytest.raises(InputError, match=r"1 'title', 2 'body', 3 'mood', 4 'city': choose with --text"):
        read(source_of(path))
    with pytest.raises(InputError, match="choose with --label"):
        read(source_of(path, text=["Body"]))
    assert read(source_of(path, text=["Body", "1"], label="3"))[0] == ("We sat there", "A fine day", "up")


def test_rows_left_out_are_counted(save):
    source = source_of(save("t.csv", "text,label\nfine,a\nno label,\nshort\n,b\none, two,a\nbroken,#N/A\ngood,b\n"))
    assert read(source) == [("fine", "a"), ("good", "b")]
    assert sorted(source.notes()) == [
        "rows with no label, left out: 3 (first at line 3)",
        "rows with no text, left out: 1 (first at line 5)",
        "rows with too many cells, left out: 1 (first at line 6)",
    ]


def test_swag_endings_go_on_from_their_opening(save):
    path = save("t.csv", ",sent1,sent2,ending0,ending1,label\n0,A cat sat.,It,ran off.,sat on.,0\n")
    assert read(source_of(path), "choice") == [("A cat sat.", "It ran off.", "It sat on.", "0")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "holds no examples"),
        ("t.csv", "text,score\n", "holds no examples"),
        ("t.csv", "text;score\na b;1,234\n", "line 2: the comma in '1,234'"),
        ("t.csv", "text,score\na b,4 stars\n", "line 2: '4 stars' is not a plain number"),
        ("t.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1: found a list"),
    ],
)
def test_bad_files_name_the_cause(save, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(source_of(save(name, content)), "regress")
