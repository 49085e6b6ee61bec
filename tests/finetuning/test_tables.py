"""Tables as people save them."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from fastbert.data.labelled.labels import count_labels
from fastbert.errors import InputError
from fastbert.tasks.finetuning.setup import TASKS
from tests.finetuning.conftest import source_of

ROWS = [("Good, the café", "pos"), ('"Bad" he said', "neg"), ("So so; fine", "pos")]
CSV = 'text,label\n"Good, the café",pos\n"""Bad"" he said",neg\nSo so; fine,pos\n'
TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
SAME = {
    "clean.csv": CSV,
    "bare-quotes.tsv": TSV,
    "quoted.tsv": TSV.replace('"Bad" he said', '"""Bad"" he said"'),
    "tabs.csv": TSV,
    "semicolons.csv": 'text;label\nGood, the café;pos\n"""Bad"" he said";neg\n"So so; fine";pos\n',
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "utf16.txt": TSV.encode("utf-16"),
    "empty-rows.csv": "\n" + CSV.replace("pos\n", "pos\n,\n\n"),
    "title.csv": f"Reviews of May,\nExported by,Anna\n\n{CSV}",
    "own-names.csv": "My reviews\n" + CSV.replace("text,label", "What they wrote,Mood"),
    "letter-case.csv": CSV.replace("text,label", " TEXT , Label"),
    "no-header.tsv": TSV.removeprefix("text\tlabel\n"),
    "header-again.tsv": TSV.replace("neg\n", "neg\ntext\tlabel\n"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "records.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=1),
}


def read(source, task="classify"):
    return [(*row.texts, row.label) for row in TASKS[task].read(source)]


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_rows(save, name):
    assert read(source_of(save(name, SAME[name]))) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "rows.parquet")
    assert read(source_of(tmp_path / "rows.parquet")) == ROWS


def test_two_bare_quotes_swallow_no_rows_and_a_quoted_line_break_makes_none(save):
    bare = save("bare.tsv", 'label\ttext\n1\t"It opens\n0\tgoes on\n1\tand closes"\n')
    assert read(source_of(bare)) == [('"It opens', "1"), ("goes on", "0"), ('and closes"', "1")]
    quoted = save("quoted.tsv", 'label\ttext\n1\t"Two\nlines"\n0\tone line\n')
    assert read(source_of(quoted)) == [("Two\nlines", "1"), ("one line", "0")]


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
    assert source.notes() == [
        "rows with no label, left out: 3 (first at line 3)",
        "rows with no text, left out: 1 (first at line 5)",
        "rows with too many cells, left out: 1 (first at line 6)",
    ]


def test_each_line_of_plain_text_is_a_row_and_one_column_keeps_its_commas(save):
    assert read(source_of(save("t.txt", "text\n\na,b\tc\n\n"), labelled=False)) == [
        ("text", ""),
        ("", ""),
        ("a,b\tc", ""),
    ]
    assert read(source_of(save("t.tsv", "text\na, b\nc, d\n"), labelled=False)) == [("a, b", ""), ("c, d", "")]


def test_labels_are_one_in_any_spelling():
    assert count_labels(["Pos", "neg", "pos", "POS", "pos"]) == {"neg": 1, "pos": 4}
    assert list(count_labels(["10", "2.0", "2", "-1"]).items()) == [("-1", 1), ("2", 2), ("10", 1)]


def test_decimal_commas(save):
    source = source_of(save("t.csv", "text;score\na b;4,750\nc d;0,5\ne f;n/a\ng h;-2\n"))
    assert [float(label) for _, label in read(source, "regress")] == [4.75, 0.5, -2]
    assert source.notes() == ["rows whose label is no number, left out: 1 (first at line 4)"]


@pytest.mark.parametrize("labels", ["02", "13", "AC", ("red", "dog")])
def test_choices_by_number_letter_or_text(save, labels):
    path = save("t.csv", "question,option1,option2,option3,answer\nWhat is it,red,blue,,{}\nWho is it,a,cat,dog,{}\n")
    path.write_text(path.read_text().format(*labels))
    assert read(source_of(path), "choice") == [
        ("What is it", "red", "blue", "0"),
        ("Who is it", "a", "cat", "dog", "2"),
    ]


def test_swag_endings_go_on_from_their_opening(save):
    path = save("t.csv", ",sent1,sent2,ending0,ending1,label\n0,A cat sat.,It,ran off.,sat on.,0\n")
    assert read(source_of(path), "choice") == [("A cat sat.", "It ran off.", "It sat on.", "0")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "holds no examples"),
        ("t.csv", "text,score\n", "holds no examples"),
        ("t.csv", 'text,score\n"a, b",1\n"never closed,2\nc,3\n', "line 3: .*quotes"),
        ("t.csv", "text,score\ncafé,1\n".encode("cp1252"), "--encoding"),
        ("t.csv", "text;score\na b;1,234\n", "line 2: the comma in '1,234'"),
        ("t.csv", "text,score\na b,4 stars\n", "line 2: '4 stars' is not a plain number"),
        ("t.jsonl", '{"text": "a", "score": 1}\n{"text"\n', "line 2: not JSON"),
        ("t.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1: found a list"),
        ("t.parquet", "text,score\n", "as Parquet"),
    ],
)
def test_bad_files_name_the_cause(save, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(source_of(save(name, content)), "regress")
