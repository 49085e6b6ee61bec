import json
import logging
import os
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from fastbert.cli import main
from fastbert.data.corpus import parts, writer
from fastbert.data.corpus import prepare as preparing
from fastbert.data.corpus.encoder import Encoder
from fastbert.data.corpus.prepare import Preparation
from fastbert.data.corpus.stored import WORK_FOLDER, Corpus
from fastbert.data.settings import PrepareSettings
from fastbert.data.tokenizer import load_tokenizer, plain_definition
from fastbert.errors import InputError
from tests import importing_from
from tests.data.corpora import CLS, prepare, prose, settings, vocabulary, write


@pytest.fixture
def texts(tmp_path):
    for number in range(4):
        write(tmp_path / "texts" / f"{number}.txt", prose(seed=number))
    return tmp_path / "texts"


@pytest.fixture
def written(monkeypatch):
    """Makes each file a group, and lists the parts that get written, in this process."""
    paths = []

    def write_parts(missing, definition, workers):
        for path, part in missing:
            parts.write_part(path, part, Encoder(definition))
            paths.append(path)

    monkeypatch.setattr(preparing, "GROUP_BYTES", 1)
    monkeypatch.setattr(parts, "write_parts", write_parts)
    return paths


def contents(corpus):
    return {file.name: file.read_bytes() for file in corpus.path.iterdir()}


def test_the_format_is_as_documented(tmp_path):
    """A released format must open for ever, so these bytes must never change."""
    text = write(tmp_path / "a.txt", "ab a\nb\n\na\n\n\u200b\n\nb b\n\nab\n")
    corpus = prepare(tmp_path / "out", text, tokenizer=vocabulary(tmp_path, ["a", "b", "##b"]))
    arrays = {
        "tokens": np.array([5, 7 + 2**15, 5, 6, 5, 6, 6, 5, 7 + 2**15], "<u2"),
        "sentences": np.array([0, 3, 4, 5, 7, 9], "<i8"),
        "documents": np.array([0, 4, 5, 7, 9], "<i8"),
        "order": np.array([1, 0, 2, 3], "<i8"),
    }
    arrays["checksums"] = np.array(list(map(zlib.crc32, arrays.values())), "<u4")
    arrays["groups"] = np.array([[0, 1, 1], [0, 4, 1], [1, 2, 2]], "<i8")
    files = contents(corpus)
    assert {name: files[f"{name}.bin"] for name in arrays} == {name: array.tobytes() for name, array in arrays.items()}
    small = ["groups.bin", "checksums.bin", "tokenizer.json", "tokenizer_config.json"]
    counts = {"tokens": 9, "unknown_tokens": 0, "sentences": 5, "documents": 4, "groups": 3}
    heldout = {"heldout_documents": 2, "heldout_tokens": 4, "heldout_by_rule": False}
    rest = {"version": 2, "fingerprint": corpus.fingerprint, "token_bytes": 2}
    crc32 = {name: zlib.crc32(files[name]) for name in small}
    assert json.loads(files["corpus.json"]) == counts | heldout | rest | {"crc32": crc32}


def test_workers_and_the_sizes_of_parts_and_blocks_change_nothing(tmp_path, texts, monkeypatch):
    whole = prepare(tmp_path / "whole", texts)
    monkeypatch.setattr(parts, "PART_CHARACTERS", 150)
    monkeypatch.setattr(writer, "BLOCK_DOCUMENTS", 5)
    assert contents(prepare(tmp_path / "pieces", texts, workers=2)) == contents(whole)


def test_ranks_share_the_files_and_give_the_same_corpus(tmp_path, texts, written, monkeypatch):
    alone = prepare(tmp_path / "alone", texts, vocab_size=60)
    written.clear()
    monkeypatch.setenv("WORLD_SIZE", "3")
    ranks = []
    for rank in "210":
        monkeypatch.setenv("RANK", rank)
        ranks.append(Preparation(settings(tmp_path / "shared", texts, vocab_size=60)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(Preparation.run, ranks)) == [None, None, alone.manifest]
    assert len(written) == 4 and contents(Corpus.open(tmp_path / "shared")) == contents(alone)


def test_a_rank_that_cannot_see_the_first_says_so(tmp_path, texts, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(preparing, "START_SECONDS", 0)
    with pytest.raises(InputError, match="shared file system"):
        prepare(tmp_path / "out", texts)


def test_a_second_run_redoes_only_what_is_missing_or_changed(tmp_path, texts, written, monkeypatch):
    monkeypatch.setattr(parts, "PART_CHARACTERS", 500)
    last = write(texts / "3.txt", prose(600).encode() + b"\xff")
    with pytest.raises(InputError, match=r"3\.txt"):
        prepare(tmp_path / "out", texts)
    with pytest.raises(InputError, match="unfinished"):
        Corpus.open(tmp_path / "out")
    lost, earlier = written[1], set(written)
    lost.unlink()
    written.clear()
    write(last, prose(seed=9))
    resumed = prepare(tmp_path / "out", texts)
    assert earlier & set(written) == {lost}
    assert contents(resumed) == contents(prepare(tmp_path / "fresh", texts))


def test_texts_in_memory_are_prepared_in_a_thread_with_nothing_printed(tmp_path, capfd, caplog, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    caplog.set_level(logging.WARNING, "fastbert")
    before = dict(os.environ)
    with ThreadPoolExecutor() as pool:
        given = PrepareSettings(text=prose().split("\n\n"), output="~/out", vocab_size=60)
        summary = pool.submit(preparing.prepare, given).result()
    assert capfd.readouterr() == ("", "") and os.environ == before
    assert (summary["corpus"], summary["documents"]) == (str(tmp_path / "out"), 12)
    assert (
        summary["fingerprint"] == prepare(tmp_path / "a", write(tmp_path / "a.txt", prose()), vocab_size=60).fingerprint
    )


def test_workers_do_not_run_a_script_that_has_no_main_guard(tmp_path):
    definition = plain_definition(load_tokenizer(vocabulary(tmp_path)))
    script = f"""
from pathlib import Path
from fastbert.data.corpus.parts import Part, write_parts
print("ran")
write_parts(((Path(name), Part(["a b"], False)) for name in "xy"), {definition!r}, 1)
"""
    command = [sys.executable, write(tmp_path / "script.py", script)]
    environment = importing_from(Path(parts.__file__).parents[3])
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"ran\n"
    assert np.load(tmp_path / "y")["ids"].tolist() == [5, 6]


def test_a_dead_worker_is_named(tmp_path, texts, monkeypatch):
    monkeypatch.setattr(parts, "PART_CHARACTERS", 150)
    monkeypatch.setattr(parts, "WORKER", "")
    with pytest.raises(InputError, match="a worker died"):
        prepare(tmp_path / "out", texts, workers=1)


def test_nothing_is_overwritten(tmp_path, texts):
    before = contents(prepare(tmp_path / "done", texts))
    write(tmp_path / "mine" / "tokenizer.json", "mine")
    (tmp_path / "busy" / WORK_FOLDER).mkdir(parents=True)
    with FileLock(tmp_path / "busy" / WORK_FOLDER / "lock"):
        for name, cause in {"done": "already holds", "mine": "not an empty folder", "busy": "another"}.items():
            with pytest.raises(InputError, match=cause):
                prepare(tmp_path / name, texts)
    assert contents(Corpus.open(tmp_path / "done")) == before


def test_the_commands(tmp_path, texts, capsys):
    main(["prepare", str(texts), "--output", str(tmp_path / "out"), "--vocab_size", "100"])
    summary = capsys.readouterr().out
    assert "4 as text" in summary and "documents  48" in summary and "0.00% are [UNK]" in summary
    sample = ["sample", "--data", str(tmp_path / "out"), "--count", "300", "--seq_len", "32"]
    main([*sample, "--json", "true"])
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(rows) == 300 and {row["next_sentence_label"] for row in rows} == {0, 1}
    for row in rows:
        assert len(row["input_ids"]) == len(row["token_type_ids"]) == len(row["labels"]) <= 32
        assert (row["input_ids"][0], row["labels"][0]) == (CLS, -100) and max(row["labels"]) > 0
    main(sample)
    assert capsys.readouterr().out.count("B follows A") == sum(row["next_sentence_label"] == 0 for row in rows)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("prepare one.txt --output out --tokenizer .", "one document in one.txt"),
        ("prepare empty.txt --output out --tokenizer .", "no text in empty.txt"),
        ("prepare empty.txt --output out --vocab_size 50", "no text in empty.txt"),
        ("prepare one.txt --output out", "--tokenizer and --vocab_size"),
        ("prepare one.txt --output out --tokenizer . --encoding klingon", "--encoding"),
        ("prepare one.txt --output out --tokenizer . --documents 0", "--documents"),
        ("sample --data nowhere", "no such corpus"),
        ("sample --data .", "not a prepared corpus"),
        ("sample --data . --seq_len 4", "--seq_len"),
        ("sample --data . --mask_rate 15", "--mask_rate"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(vocabulary(tmp_path))
    write(tmp_path / "one.txt", prose(1))
    write(tmp_path / "empty.txt", "")
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("source", "vocab", "options", "documents"),
    [
        ("enwiki/wiki_13", "uncased", {}, 60),
        ("wikitext-2-raw", "uncased", {}, 60),
        ("gutenberg", "uncased", {"documents": 20}, 141),
        ("cmrc2018/cmrc2018_trial.json", "chinese", {}, 256),
    ],
)
def test_real_text(tmp_path, shared_data, source, vocab, options, documents):
    tokenizer = str(shared_data / "vocab" / f"bert-base-{vocab}")
    manifest = prepare(tmp_path / "out", shared_data / source, tokenizer=tokenizer, **options).manifest
    assert manifest.documents == documents
    assert 25 < manifest.tokens / manifest.sentences < 45 and manifest.unknown_tokens < 0.005 * manifest.tokens
