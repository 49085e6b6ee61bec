"""Damage is named, and corpora of version 1 open."""

import json
import shutil

import numpy as np
import pytest

from fastbert.data.corpus import stored
from fastbert.data.corpus.stored import Corpus
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings
from fastbert.errors import InputError
from tests.data.corpora import as_version_1, prepare, prose, write


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return prepare(folder / "corpus", write(folder / "a.txt", prose(100)))


@pytest.fixture(params=[1, 2])
def folder(request, whole, tmp_path):
    copy = Corpus.open(shutil.copytree(whole.path, tmp_path / "corpus"))
    return (as_version_1(copy) if request.param == 1 else copy).path


def overwrite(path, start, data):
    with path.open("r+b") as stream:
        stream.seek(start)
        stream.write(data)


@pytest.mark.parametrize("name", ["tokens.bin", "sentences.bin", "documents.bin", "order.bin", "groups.bin"])
def test_damage_that_keeps_the_size_is_caught_on_opening(folder, name):
    path = folder / name
    content = path.read_bytes()
    half = len(content) // 16 * 8
    for data in bytes(half), b"\xff" * half, bytes([content[half] ^ 1]):
        overwrite(path, half, data)
        with pytest.raises(InputError, match=r"damaged.*again"):
            Corpus.open(folder)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("corpus.json", "}", "", "damaged"),
        ("corpus.json", '"version": ', '"version": 1', "newer"),
        ("corpus.json", '"tokens": ', '"tokens": 1', "wrong size"),
        ("corpus.json", '"token_bytes": 2', '"token_bytes": "2"', "damaged"),
        ("corpus.json", '"heldout_tokens": ', '"heldout_tokens": 1', "damaged"),
        ("tokenizer.json", '"##q"', '"##Q"', "damaged"),
        ("tokenizer.json", "{", "", "damaged"),
    ],
)
def test_damaged_descriptions(folder, name, old, new, cause):
    write(folder / name, (folder / name).read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        Corpus.open(folder)


def test_a_large_corpus_is_probed_on_opening_and_each_block_is_checked_before_use(tmp_path, monkeypatch):
    for name, value in {"BLOCK_BYTES": 512, "CHECKED_WHOLE_BYTES": 0, "BLOCKS_PROBED": 2}.items():
        monkeypatch.setattr(stored, name, value)
    corpus = prepare(tmp_path / "corpus", write(tmp_path / "a.txt", prose(200)))
    for version in 2, 1:
        for name in "tokens", "sentences", "documents", "order":
            path = corpus.path / f"{name}.bin"
            content = path.read_bytes()
            overwrite(path, 512, bytes(512))
            with pytest.raises(InputError, match="damaged near byte"):
                stream = ExampleStream([Corpus.open(corpus.path)], "all", ExampleSettings())
                stream.take(np.arange(3 * stream.epoch_size))
            overwrite(path, len(content) // 2, bytes(len(content) - len(content) // 2))
            with pytest.raises(InputError, match="damaged near byte"):
                Corpus.open(corpus.path)
            path.write_bytes(content)
        assert Corpus.open(corpus.path).tokens.unchecked[1:-1].all()
        if version == 2:
            as_version_1(corpus)


def test_the_released_corpus_gives_its_examples(shared_data):
    released = shared_data.parent / "released" / "5bd6e9b"
    expected = json.loads((released / "expected.json").read_text())["examples"]
    examples = ExampleStream([Corpus.open(released / "corpus")], "train", ExampleSettings(seq_len=32)).take(
        np.arange(4)
    )
    assert examples.input_ids.tolist() == [number for row in expected for number in row["input_ids"]]
    assert examples.labels.tolist() == [label for row in expected for label in row["labels"] if label != -100]
