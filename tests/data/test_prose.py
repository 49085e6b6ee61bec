import bz2
import gzip
import json
import lzma
import textwrap
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest

from fastbert.data.corpus.prose import Prose, find_files, find_prose
from fastbert.data.settings import ReadSettings
from fastbert.errors import InputError
from fastbert.tables.read import files
from tests.data.corpora import prose, write

DOCUMENTS = [['Say "yes", café; 你好。', "Second line."], ["Another one."]]
TEXTS = ["\n".join(document) for document in DOCUMENTS]
PLAIN = "\n\n".join(TEXTS) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
CSV = 'id,text\n1,"Say ""yes"", café; 你好。\nSecond line."\n2,Another one.\n'


def parquet(columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


def read(path, **options):
    paragraphs = Prose(path, ReadSettings(**options)).paragraphs()
    return [list(document) for is_text, document in groupby(paragraphs, bool) if is_text]


SAME_DOCUMENTS = {
    "plain.txt": PLAIN,
    "crlf.txt": PLAIN.replace("\n", "\r\n"),
    "cr.txt": PLAIN.replace("\n", "\r"),
    "bom.txt": PLAIN.encode("utf-8-sig"),
    "utf16le.txt": ("\ufeff" + PLAIN).encode("utf-16-le"),
    "utf16be.txt": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "blanks.txt": "\n \n" + PLAIN.replace("\n\n", "\n\t\n\n \n") + "\n\n",
    "a.txt.GZ": gzip.compress(PLAIN.encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode("utf-8-sig"), "zstd", asbytes=True),
    "wiki_00": "".join(f'<doc id="1" title="a">\n{text}\n</doc>\n' for text in TEXTS).replace("\nS", "\n\nS"),
    "wiki_01": JSONL,
    "A.JSONL": "\n" + JSONL.replace('"text"', '"Text"').replace("\n", "\r\n\r\n") + '{"text": null}',
    "lines.json": JSONL,
    "long-first-line.json": JSONL.replace('"id": 1', f'"id": "{"1" * 100_000}"'),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "squad.json": json.dumps({"data": [{"paragraphs": [{"context": text} for text in TEXTS]}]}),
    "a.csv": CSV,
    "excel.CSV": ("My export\n\n" + CSV.replace("id,text", "ID,Text ") + ",\n\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "semicolons.csv": CSV.replace("id,", "id;").replace("1,", "1;").replace("2,", "2;"),
    "quoted.tsv": CSV.replace("id,", "id\t").replace("1,", "1\t").replace("2,", "2\t"),
    "a.parquet": parquet({"id": [1, 2, 3], "TEXT": [*TEXTS, None]}),
    "a.parquet.gz": gzip.compress(parquet({"text": TEXTS})),
}


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name):
    assert read(write(tmp_path / name, SAME_DOCUMENTS[name])) == DOCUMENTS


@pytest.mark.parametrize("encoding", ["gbk", "big5"])
def test_other_encodings_need_the_flag(tmp_path, encoding):
    path = write(tmp_path / "old.txt", ("plain\n" * 20_000 + "\n你好。").encode(encoding))
    with pytest.raises(InputError, match=r"old\.txt.*--encoding"):
        read(path)
    assert read(path, encoding=encoding)[1] == ["你好。"]


def test_bare_quotes_in_a_tsv_are_text(tmp_path):
    path = write(tmp_path / "a.tsv", 'label\tbody\n1\t"Open\n0\t"Shut" up\n')
    assert read(path, column="Body") == [['"Open'], ['"Shut" up']]


def test_wikitext_loses_its_markup(tmp_path):
    text = " \n = One = \n \n 3 @.@ 5 m @-@ long . \n = Win ; D = \n \n = = Part = = \n \n = Two = \n"
    assert read(write(tmp_path / "wiki.raw", text)) == [["One", "3.5 m-long .", "Win ; D", "Part"], ["Two"]]


def test_wrapped_text_is_joined_into_paragraphs_of_one_document(tmp_path):
    paragraphs = [" ".join(document.split()) for document in prose().split("\n\n")]
    wrapped = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in paragraphs)
    marks = [f"*** {mark} OF THE PROJECT GUTENBERG EBOOK X ***" for mark in ("START", "END")]
    assert read(write(tmp_path / "a.txt", wrapped)) == [paragraphs]
    assert read(write(tmp_path / "b.txt", f"Licence\n{marks[0]}\n{wrapped}\n{marks[1]}\nLicence")) == [paragraphs]
    assert read(write(tmp_path / "a.jsonl", json.dumps({"text": wrapped}))) == [paragraphs]
    assert len(read(tmp_path / "a.txt", format="text")) == len(paragraphs)


@pytest.mark.parametrize("line", ["word " * 14, "Short one. " * 6, "It has no final stop. Nor has this " * 9])
def test_lines_of_even_width_are_not_taken_for_wrapping(tmp_path, line):
    assert read(write(tmp_path / "a.txt", (f"{line}\n" * 9 + "\n") * 2)) == [[line.strip()] * 9] * 2


@pytest.mark.parametrize(("documents", "sizes"), [("auto", [2, 1]), ("file", [3]), ("paragraph", [1, 1, 1]), (5, [3])])
def test_the_documents_flag_overrides_boundaries(tmp_path, documents, sizes):
    assert list(map(len, read(write(tmp_path / "a.txt", PLAIN), documents=documents))) == sizes


@pytest.mark.parametrize("unit", ["Some words here. ", "nostops ", "没有空格"])
def test_a_long_line_is_cut_at_the_best_place_and_loses_nothing(tmp_path, unit):
    line = (unit * 9000).strip()
    [pieces] = read(write(tmp_path / "a.txt", line))
    assert "".join(pieces) == line and len(pieces) > 1 and all(piece.startswith(unit.strip()) for piece in pieces)
    assert read(tmp_path / "a.txt", documents=1) == [[piece] for piece in pieces]
    assert read(tmp_path / "a.txt", documents="paragraph") == [pieces]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "no mark".encode("utf-16-le"), "--encoding"),
        ("a.txt", "ok\n" + "x" * 1001, "line 2: over 1,000"),
        ("a.txt.gz", gzip.compress(prose().encode())[:-30], "cannot read"),
        ("a.txt.zst", b"not compressed", "cannot read"),
        ("a.zip", b"PK", "unpack"),
        ("a.xml", "<mediawiki>", "WikiExtractor"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no column named 'text'.*body.*--column"),
        ("a.jsonl", '{"text": 5}\n', "line 1: found int"),
        ("a.csv", "id,body\n1,a\n", "'id', 'body'.*--column"),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: 3 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "quotes"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n', "line 2: .*--quoted"),
        ("a.parquet", b"text", "Parquet"),
        ("a.parquet", parquet({"body": ["a"]}), "--column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "LONGEST_LINE", 1000)
    with pytest.raises(InputError, match=message) as raised:
        read(write(tmp_path / name, content))
    assert name in str(raised.value) and "\n" not in str(raised.value)


def test_folders_and_globs_give_each_file_once(tmp_path):
    for name in "b.txt", "sub/a[1].txt", ".hidden/c.txt", "out/tokens.bin":
        write(tmp_path / name, "text")
    patterns = [str(tmp_path / pattern) for pattern in ("sub/a[1].txt", "**/*.txt", ".")]
    assert [file.name for file in find_files(patterns, tmp_path / "out")] == ["a[1].txt", "b.txt"]
    with pytest.raises(InputError, match="no such file"):
        find_files([str(tmp_path / "*.csv")], tmp_path / "out")


def test_strings_are_texts_unless_all_name_files(tmp_path):
    def documents(data):
        [prose] = find_prose(data, ReadSettings(), tmp_path / "out")
        return [list(document) for is_text, document in groupby(prose.paragraphs(), bool) if is_text]

    rows = [{"Text": text} for text in TEXTS]
    for data in TEXTS, iter(TEXTS), rows, pyarrow.Table.from_pylist(rows), [str(write(tmp_path / "a b", PLAIN))]:
        assert documents(data) == DOCUMENTS
    with pytest.raises(InputError, match="no such file"):
        documents(["my wiki.txt", "books"])


def test_the_readme_of_a_data_set_is_not_its_text(tmp_path):
    write(tmp_path / "README.md", "A card")
    assert find_files([str(tmp_path)], tmp_path / "out") == [tmp_path / "README.md"]
    shard = write(tmp_path / "data" / "train-00000-of-00001.parquet", parquet({"text": TEXTS}))
    assert find_files([str(tmp_path)], tmp_path / "out") == [shard]
