"""Tables as people save them give their own rows, or a message."""

import csv
import gzip
import io
import json
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastbert.errors import InputError
from fastbert.tables.read import files, structured
from fastbert.tables.read.sources import Source
from fastbert.tables.read.table import read_table
from fastbert.tables.settings import TableSettings
from tests.data.corpora import write

ROWS = [["Good, the café", "pos"], ['"Bad" he said', "neg"], ["So so; fine", "pos"]]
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
    "blank-lines.csv": "\n" + CSV.replace("pos\n", "pos\n\n\n") + ",\n,\n",
    "title.csv": f"Reviews of May,\nExported by,Anna\n\n{CSV}",
    "own-names.csv": "My reviews\n" + CSV.replace("text,label", "What they wrote,Label"),
    "letter-case.csv": CSV.replace("text,label", " TEXT , Label"),
    "no-header.tsv": TSV.removeprefix("text\tlabel\n"),
    "header-again.tsv": TSV.replace("neg\n", "neg\ntext\tlabel\n"),
    "pasted.csv": f"```csv\n{CSV}```\n",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "records.jsonl": "\n\n".join(map(json.dumps, RECORDS)).replace('"text"', '"Text"', 1),
    "lists.jsonl": "\n".join(map(json.dumps, ROWS)),
    "list.json": json.dumps(RECORDS, indent=1),
    "list.jsonl": json.dumps(RECORDS),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in RECORDS)) for name in RECORDS[0]}),
    "split.json": json.dumps({"columns": ["text", "label"], "data": ROWS}),
}


def read(path, labelled=False, **flags):
    table = read_table(Source(path, TableSettings(**flags)), labelled=labelled, plain_text=not labelled)
    return [row.cells for row in table.rows]


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_rows(tmp_path, name):
    assert read(write(tmp_path / name, SAME[name]), labelled=True) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("t.csv", "tweet\ngood film here\nbad film", [["good film here"], ["bad film"]]),
        ("t.csv", 'text\na\n""\n\ntext\n""\n\n', [["a"], [""], [""], ["text"], [""]]),
        ("t.csv", 'text\n"a, b"\n"c\nd"\ne, f', [["a, b"], ["c\nd"], ["e, f"]]),
        ("t.csv", "id,text\n1,a\n,\n3\n", [["1", "a"], ["", ""], ["3", None]]),
        ("t.csv", "Satz;Note\na b;4,75\nc d;0,5\n", [["a b", "4,75"], ["c d", "0,5"]]),
        ("t.csv", ",0\n0,a b\n1,c d\n", [["0", "a b"], ["1", "c d"]]),
        ("t.csv", "Nr,Brief\n" + ('1,"' + "a\n" * 70 + 'b"\n') * 3, [["1", "a\n" * 70 + "b"]] * 3),
        ("t.txt", '\ntext\n\n"a,b\tc"\n\n', [[""], ["text"], [""], ['"a,b\tc"']]),
        ("t.tsv", 'label\ttext\n1\t"Two\nlines"\n0\tone\n', [["1", "Two\nlines"], ["0", "one"]]),
        ("t.tsv", 'label\ttext\n1\t"a\n0\tb"\n1\tc "d"', [["1", '"a'], ["0", 'b"'], ["1", 'c "d"']]),
        ("t.tsv", "book a table for two\tfood\nwrite my text\ttext", None),
        ("t.tsv", "gj04\t1\t\tThe cat sat.\ngj04\t0\t*\tSat cat the.", None),
    ],
    ids=count(),
)
def test_one_row_for_each_row(tmp_path, name, content, rows):
    assert read(write(tmp_path / name, content)) == (rows or [line.split("\t") for line in content.split("\n")])


@pytest.mark.parametrize(
    ("name", "content", "flag", "rows"),
    [
        ("t.tsv", "Great phone\tAlice\nIt broke after two days\tBob", "header", {False: 2, True: 1}),
        ("t.tsv", "write my text\ttext\nplay some jazz\tmusic", "header", {False: 2, True: 1}),
        ("t.csv", "Feedback\nIt broke after two days", "header", {False: 2, True: 1}),
        ("t.tsv", "Report\nIt broke.\t1\nIt works.\t0", "header", {False: 3}),
        ("t.csv", "Exported by,Anna\ntext,label\na,b", "header", {False: 3, True: 1}),
        ("t.csv", "Good film, loved it.\nBad film, hated it.", "delimiter", {"none": 2, "comma": 2}),
        ("t.csv", "1;2,Is it so?;x.\n3;4,It is.;y.", "delimiter", {";": 2}),
        ("t.tsv", 'id\ttext\n1\t"It opens\n2\tgoes on\n3\tand closes"', "quoted", {False: 3, True: 1}),
        ("t.csv", 'id,text\n1,"It opens\n2,goes on\n3,and closes"', "quoted", {False: 3, True: 1}),
    ],
)
def test_a_file_that_can_be_read_two_ways_names_the_flag(tmp_path, name, content, flag, rows):
    path = write(tmp_path / name, content)
    with pytest.raises(InputError, match=f"{name}.*--{flag}"):
        read(path)
    assert {value: len(read(path, **{flag: value})) for value in rows} == rows


WORDS = ["good", "film", "text", "the", "1,000", "so,", "a;", '"quote', 'end"', '"both"', "你好", "end.", "7", "|"]
TEXTS = st.lists(st.sampled_from([*WORDS, "two\nlines", "a\ttab"]), min_size=2, max_size=7).map(" ".join)
COLUMNS = {
    "text": TEXTS,
    "Wortlaut": TEXTS,
    "label": st.sampled_from(["pos", "neg", "question", "not sure"]),
    "stars": st.integers(1, 5).map(str),
    "Who": st.sampled_from(["Ann", "Bob", ""]),
}


@st.composite
def tables(draw):
    others = draw(st.lists(st.sampled_from(list(COLUMNS)[2:]), max_size=2, unique=True))
    names = draw(st.permutations([draw(st.sampled_from(list(COLUMNS)[:2])), *others]))
    return names, draw(st.lists(st.tuples(*(COLUMNS[name] for name in names)).map(list), min_size=3, max_size=12))


@settings(max_examples=150)
@given(
    table=tables(),
    header=st.booleans(),
    delimiter=st.sampled_from("\t,;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, None]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_generated_table_gives_its_rows_or_a_message(
    tmp_path_factory, table, header, delimiter, quoting, newline, encoding
):
    names, rows = table
    text, delimiter = io.StringIO(), delimiter if names[1:] or delimiter == "\t" else ","
    if quoting is None:
        delimiter, rows = "\t", [[" ".join(cell.split()) for cell in row] for row in rows]
        text.writelines("\t".join(row) + newline for row in [names] * header + rows)
    else:
        csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=newline).writerows(
            [names] * header + rows
        )
    path = tmp_path_factory.getbasetemp() / ("generated.tsv" if delimiter == "\t" else "generated.csv")
    write(path, text.getvalue().encode(encoding))
    assert read(path, header=header, delimiter=delimiter, quoted=quoting is not None) == rows
    try:
        source = Source(path, TableSettings())
        found = [row.cells for row in read_table(source).rows]
    except InputError as error:
        assert any(flag in str(error) for flag in ("--header", "--delimiter", "--quoted"))
    else:
        assert found == rows or (len(found) == len(rows) and "--quoted" in str(source.notes()))


@pytest.mark.parametrize(
    ("name", "rows", "header"),
    [
        ("glue/MRPC/train.tsv", 3668, True),
        ("glue/SST-2/dev.tsv", 872, True),
        ("glue/STS-B/train.tsv", 5749, True),
        ("glue/MNLI-sample/train.tsv", 48, True),
        ("chnsenticorp/train.tsv", 9600, True),
        ("swag/train_sample.csv", 91, True),
        ("codah/full_data.tsv", 2776, False),
        ("goemotions/dev.tsv", 5426, False),
    ],
)
def test_published_files_need_no_flags(shared_data, name, rows, header):
    quoted = name.startswith(("swag", "goemotions"))
    with (shared_data / name).open(encoding="utf-8-sig") as file:
        lines = csv.reader(file, delimiter="," if "csv" in name else "\t", quoting=0 if quoted else csv.QUOTE_NONE)
        expected = [[cell.strip() for cell in cells] for cells in lines][header:]
    assert len(expected) == rows and read(shared_data / name) == expected


def test_rows_keep_their_numbers_and_lines_and_those_left_out_are_counted(tmp_path):
    path = write(tmp_path / "t.csv", 'Title\ntext,label\n"a\nb",x\none, two,x\n\nc,y\n')
    source = Source(path, TableSettings())
    assert [row[:2] for row in read_table(source, labelled=True).rows] == [(0, "line 3"), (2, "line 7")]
    assert source.notes() == [
        "lines above the header, left out: 1 (first at line 1)",
        "rows with too many cells, left out: 1 (first at line 5)",
    ]
    with pytest.raises(InputError, match="line 5: 3 cells"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", 'text,score\n"a, b",1\n"never closed,2\nc,3\n', "line 3: .*quotes"),
        ("t.csv", "text,score\ncafé,1\n".encode("cp1252"), "--encoding"),
        ("t.csv", "text,score\na,1\n".encode("utf-16-le"), "--encoding"),
        ("t.csv", "text" + "," * 20_000, "over 10,000 columns"),
        ("t.jsonl", '{"text": "a", "score": 1}\n{"text"\n', "line 2: not JSON"),
        ("t.jsonl", '{"text": "a"}\n["b"]\n', "line 2: its form differs"),
        ("t.jsonl", '{"text": "a", "x": ' + "[" * 200_000 + "]" * 200_000 + "}", "line 1: .*nested"),
        ("t.jsonl", '{"text": "a", "id": ' + "1" * 5000 + "}", "line 1: a number"),
        ("t.json.gz", gzip.compress(b"[" + b" " * 10**6), "over 100,000 characters"),
        ("t.json", "[" + "[]," * 600 + "[]]", "over 1,000 values"),
        ("t.csv.xz", "text\n", "cannot read"),
        ("t.parquet", "text,score\n", "as Parquet"),
        ("t.arrow", "text,score\n", "Arrow"),
        ("t.xlsx", "PK", "as a workbook"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_files_name_the_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(structured, "LARGEST_JSON", 100_000)
    monkeypatch.setattr(structured, "MOST_JSON_VALUES", 1000)
    with pytest.raises(InputError, match=cause) as raised:
        read(write(tmp_path / name, content))
    assert name in str(raised.value)


def test_huge_rows_do_not_pile_up_in_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 1000)
    assert len(files.take_sample(iter(["a" * 400] * 50), len)) == 3
    assert read(write(tmp_path / "t.csv", "text\n" + ("a" * 400 + "\n") * 50)) == [["a" * 400]] * 50
