"""Several files, `datasets` folders, and data in memory."""

import hashlib

import numpy as np
import pandas
import pyarrow
import pytest

from fastbert.errors import InputError
from fastbert.tables.read.sources import DEV, TRAIN, Source
from fastbert.tables.read.table import read_table
from fastbert.tables.settings import TableSettings
from tests.data.corpora import write

COLUMNS = {"text": ["a", None, "c"], "label": [1, 0, -1], "tags": [[0], [1, 1], []]}
ROWS = list(map(list, zip(*COLUMNS.values(), strict=True)))
NAMES = {"label": ["no", "yes"], "tags": ["O", "B-PER"]}


def source_of(data, splits=()):
    return Source(data, TableSettings(), "--train", splits)


def read(data, splits=()):
    table = read_table(source_of(data, splits))
    return table.names, table.label_names, [row.cells for row in table.rows]


@pytest.fixture(scope="module")
def dataset():
    datasets = pytest.importorskip("datasets")
    label, tags = (datasets.ClassLabel(names=names) for names in NAMES.values())
    features = datasets.Features(text=datasets.Value("string"), label=label, tags=datasets.Sequence(tags))
    return datasets.Dataset.from_dict(COLUMNS, features)


def test_tables_in_memory_give_the_same_rows_and_fingerprint(dataset):
    records = dataset.to_list()
    forms = [
        COLUMNS,
        records,
        iter(records),
        pyarrow.table(COLUMNS),
        dataset.to_pandas(),
        dataset.to_pandas().convert_dtypes(),
    ]
    assert len({source_of(form).fingerprint() for form in [records, *forms[3:]]}) == 1
    assert source_of(records[1:]).fingerprint() != source_of(records).fingerprint()
    for form in forms:
        assert read(form) == (list(COLUMNS), {}, ROWS)
    assert read(list(map(tuple, ROWS))) == read(pandas.DataFrame(ROWS)) == ([""] * 3, {}, ROWS)
    for texts in ["a", "", "c"], np.array(["a", "", "c"]), pandas.Series(["a", "", "c"]), pyarrow.array(["a", "", "c"]):
        assert read(texts) == (["text"], {}, [["a"], [""], ["c"]])


def test_a_dataset_keeps_its_label_names_and_its_selection_in_every_form(dataset, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = datasets.DatasetDict(train=dataset, validation=dataset.select([2, 0]).with_format("numpy"))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "validation": 1})
    write(tmp_path / "saved" / "train" / "cache-0123.arrow", "another version of the rows")
    write(tmp_path / "hub" / "README.md", "A card")
    for name, rows in {
        "train-00000-of-00002": [0],
        "train-00001-of-00002": [1, 2],
        "dev-00000-of-00001": [2, 0],
    }.items():
        dataset.select(rows).to_parquet(tmp_path / "hub" / "data" / f"{name}.parquet")
    for data in splits, tmp_path / "saved", tmp_path / "hub":
        assert read(data, TRAIN) == (list(COLUMNS), NAMES, ROWS)
        assert read(data, DEV) == (list(COLUMNS), NAMES, [ROWS[2], ROWS[0]])
        with pytest.raises(InputError, match=r"several splits \(.*train"):
            read(data)
    assert read(tmp_path / "saved" / "train") == read(f"{tmp_path}/hub/*/train-*") == read(dataset)


def test_shards_are_matched_by_column_and_rows_say_where_they_are_from(tmp_path, monkeypatch):
    shards = [write(tmp_path / "a.csv", "Satz,label\na,1\n"), write(tmp_path / "b.csv", "Label;Satz\n0;b\n")]
    monkeypatch.setenv("HOME", str(tmp_path))
    for data in shards, tmp_path, "~/*.csv":
        rows = [(0, "a.csv, line 2", ["a", "1"]), (1, "b.csv, line 2", ["b", "0"])]
        assert list(read_table(source_of(data)).rows) == rows
    assert source_of(shards[0]).fingerprint() == hashlib.sha256(shards[0].read_bytes()).hexdigest()
    assert source_of(shards).fingerprint() != source_of(shards[::-1]).fingerprint()
    with pytest.raises(InputError, match="as a Path"):
        read(list(map(str, shards)))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"a.csv": "text,label\na,1", "b.csv": "text,score\nb,2"}, r"b\.csv has the columns"),
        ({"a.csv": "text,label\na,1", "a.jsonl": '{"text": "a"}'}, "several kinds"),
        ({"mrpc/train.csv": "text\na", "sst2/train.csv": "text\nb"}, "several subsets"),
        ({"README.md": ""}, "no data files"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, contents, cause):
    for name, content in contents.items():
        write(tmp_path / name, content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, TRAIN)


@pytest.mark.parametrize("data", [7, {"a", "b"}, {"text": "one"}, {"a": [1], "b": [1, 2]}], ids=range(4))
def test_what_is_no_table_is_refused(data):
    with pytest.raises(InputError, match="--train"):
        read(data)
