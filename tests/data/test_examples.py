import dataclasses
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbert.data.corpus.stored import ARRAYS, BLOCK_BYTES, BLOCKS_PROBED, Corpus
from fastbert.data.sampling.hashing import shuffle
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings
from fastbert.errors import InputError
from tests.data.corpora import CLS, FIRST_ID, MASK, SEP, UNK, prepare, prose, rows_of, write

SEEDS = st.integers(0, 2**63 - 1)


def stream_of(*corpora, split="all", **settings):
    return ExampleStream(corpora, split, ExampleSettings(**settings))


def epoch_of(stream, epoch=0, count=1):
    return stream.take(epoch * stream.epoch_size + np.arange(count * stream.epoch_size))


def pairs_of(examples):
    for (ids, types, _), label in zip(rows_of(examples), examples.next_sentence_label, strict=True):
        first, second = np.flatnonzero(ids == SEP)
        assert ids[0] == CLS and second == len(ids) - 1
        assert types.tolist() == [0] * (first + 1) + [1] * (second - first)
        yield ids[1:first], ids[first + 1 : second], label


@given(st.integers(1, 3000), SEEDS)
def test_shuffle_is_a_permutation(size, key):
    assert sorted(shuffle(np.arange(size), size, np.full(size, key))) == list(range(size))


@given(st.booleans(), st.integers(8, 200), SEEDS, st.integers(0, 10**9))
def test_every_label_is_true_and_no_span_comes_twice_in_an_epoch(book, awkward, odd, seq_len, seed, epoch):
    source = awkward if odd else book
    examples = epoch_of(stream_of(source.corpus, seq_len=seq_len, seed=seed), epoch)
    assert examples.lengths.max() <= seq_len
    seen = []
    for a, b, label in pairs_of(examples):
        for span in a, b:
            assert span.tolist() == list(range(span[0], span[-1] + 1))
            assert source.document[span[0]] == source.document[span[-1]] >= 0
        assert (source.document[a[0]] != source.document[b[0]]) == label
        assert label or b[0] == a[-1] + 1
        seen += a.tolist() if label else a.tolist() + b.tolist()
    assert len(seen) == len(set(seen))


def test_chunks_tile_the_corpus_and_move_each_epoch(book):
    pairs = stream_of(book.corpus, seq_len=64).cutters[0]
    edges = []
    for key in 1, 2:
        _, starts, ends = pairs.chunk(np.arange(pairs.size), np.full(pairs.size, key))
        assert [*sorted(starts), book.corpus.manifest.tokens] == [0, *sorted(ends)]
        assert np.isin(starts, book.corpus.sentences.values).all()
        edges.append(set(starts))
    assert edges[0] != edges[1]


def test_pairs_meet_between_sentences_and_hold_whole_words(book):
    sentence, word = np.append(book.sentence, -1), np.append(book.word, -1)
    for a, b, _ in pairs_of(epoch_of(stream_of(book.corpus), count=3)):
        assert sentence[a[-1]] != sentence[a[-1] + 1] and sentence[b[0]] != sentence[b[0] - 1]
        assert word[a[0]] != word[a[0] - 1] and word[b[-1]] != word[b[-1] + 1]


def test_labels_are_even_and_length_does_not_reveal_them(book):
    examples = epoch_of(stream_of(book.corpus, seq_len=48), count=30)
    lengths, labels = examples.lengths, examples.next_sentence_label
    assert labels.mean() == pytest.approx(0.5, abs=0.015)
    assert lengths[labels == 0].mean() == pytest.approx(lengths[labels == 1].mean(), abs=1)
    assert lengths.mean() > 0.85 * 48


def test_one_row_in_ten_is_shorter(tmp_path):
    corpus = prepare(
        tmp_path / "corpus", write(tmp_path / "a.txt", "\n".join(f"a {letter}\n" * 2000 for letter in "abcd"))
    )
    lengths = epoch_of(stream_of(corpus, seq_len=128), count=30).lengths
    assert (lengths < 120).mean() == pytest.approx(0.1, abs=0.02) and lengths.min() < 24


def test_an_epoch_is_shuffled_across_the_corpus_and_differs_from_the_next(book):
    stream = stream_of(book.corpus, seq_len=32)
    first, second = (np.array([a[0] for a, _, _ in pairs_of(epoch_of(stream, epoch))]) for epoch in (0, 1))
    assert len(set(book.document[first[:50]])) > 25
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15


@given(st.booleans(), st.integers(8, 200), SEEDS, st.integers(0, 1000))
def test_without_nsp_rows_are_full_and_cover_the_corpus_once(book, awkward, odd, seq_len, seed, epoch):
    source = awkward if odd else book
    examples = epoch_of(stream_of(source.corpus, seq_len=seq_len, seed=seed, nsp=False), epoch)
    assert examples.next_sentence_label is None and not examples.token_type_ids.any()
    assert 3 <= examples.lengths.min() <= examples.lengths.max() <= seq_len
    assert (examples.lengths < seq_len - 2).sum() <= 1
    ids = np.concatenate([ids for ids, _, _ in rows_of(examples)])
    is_text = ids >= FIRST_ID
    assert sorted(ids[is_text]) == list(range(FIRST_ID, len(source.document)))
    neighbours = is_text[1:] & is_text[:-1]
    assert (np.diff(source.document[ids])[neighbours] == 0).all()


@given(st.lists(st.integers(0, 10**12), max_size=12), st.booleans(), st.booleans())
def test_an_example_does_not_depend_on_its_batch(book, numbers, nsp, whole_word):
    stream = stream_of(book.corpus, book.corpus, seq_len=40, nsp=nsp, whole_word=whole_word)
    numbers = np.array(numbers, np.int64)
    together, alone = stream.take(numbers), [stream.take(number[None]) for number in numbers]
    for name in ["input_ids", "token_type_ids", "lengths", "labels"] + ["next_sentence_label"] * nsp:
        assert getattr(together, name).dtype == np.int64
        assert getattr(together, name).tolist() == [value for one in alone for value in getattr(one, name)]
    assert stream.lengths(numbers).tolist() == together.lengths.tolist()


def test_the_seed_changes_the_examples(book):
    assert len({tuple(stream_of(book.corpus, seed=seed).take(np.arange(2)).labels) for seed in range(5)}) == 5


@pytest.mark.parametrize("whole_word", [False, True])
@pytest.mark.parametrize(("rate", "nsp"), [(0.15, True), (0.4, False)])
def test_masking_follows_the_rules(book, whole_word, rate, nsp):
    examples = epoch_of(stream_of(book.corpus, whole_word=whole_word, mask_rate=rate, nsp=nsp), count=10)
    rows = rows_of(examples)
    shown, labels = examples.input_ids[examples.label_rows], examples.labels
    assert (np.diff(examples.label_rows) > 0).all()
    assert labels.min() >= FIRST_ID and shown[shown != MASK].min() >= FIRST_ID
    assert len(labels) / sum((ids >= FIRST_ID).sum() for ids, _, _ in rows) == pytest.approx(rate, abs=0.003)
    assert [(shown == MASK).mean(), (shown == labels).mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    assert all(chosen.any() for _, _, chosen in rows)
    assert np.mean([chosen[1] for _, _, chosen in rows]) == pytest.approx(rate, abs=0.04)
    splits_a_word = any(np.isin(book.word[ids[chosen]], book.word[ids[~chosen]]).any() for ids, _, chosen in rows)
    assert splits_a_word != whole_word


def test_unknown_tokens_are_never_chosen(tmp_path):
    corpus = prepare(tmp_path / "corpus", write(tmp_path / "a.txt", "? ? ?\n? ?\n\n" * 5 + "ab ? ?\n? c\n\n" * 5))
    examples = epoch_of(stream_of(corpus, whole_word=True), count=5)
    assert UNK in examples.input_ids and len(examples.labels) and UNK not in examples.labels


@pytest.mark.parametrize("nsp", [False, True])
def test_the_splits_share_no_document(book, nsp):
    def documents(split):
        examples = epoch_of(stream_of(book.corpus, split=split, nsp=nsp), count=2)
        return {document for ids, _, _ in rows_of(examples) for document in book.document[ids]} - {-1}

    train, heldout = documents("train"), documents("heldout")
    assert len(heldout) == book.corpus.manifest.heldout_documents >= 2
    assert not train & heldout and len(train | heldout) == 100


def test_several_corpora_are_mixed_by_size(tmp_path):
    texts = {"x": "x x x\nx x\n\n" * 30, "y": "y y y\ny y\n\n" * 10}
    x, y = (prepare(tmp_path / name, write(tmp_path / f"{name}.txt", text)) for name, text in texts.items())
    letters = [x.tokenizer.decode(ids[1]) for ids, _, _ in rows_of(epoch_of(stream_of(x, y)))]
    assert letters != sorted(letters) == ["x"] * 30 + ["y"] * 10


def test_corpora_must_share_a_tokenizer(book, awkward):
    with pytest.raises(InputError, match="different tokenizers"):
        stream_of(book.corpus, awkward.corpus)


def test_one_sentence_documents_suit_only_masked_lm(tmp_path):
    corpus = prepare(tmp_path / "corpus", write(tmp_path / "a.txt", prose().replace("\n", "\n\n")))
    with pytest.raises(InputError, match=r"one sentence.*--nsp false.*--documents"):
        stream_of(corpus)
    assert stream_of(corpus, nsp=False).epoch_size > 0


@pytest.mark.parametrize("nsp", [False, True])
def test_a_corpus_beyond_32_bits(book, tmp_path, nsp):
    """Two documents of 2^32 zeros, a hole in a sparse file, come before the book and are its training part."""
    small, folder, hole = book.corpus, tmp_path / "large", 2**33
    shutil.copytree(small.path, folder)
    with (folder / "tokens.bin").open("wb") as stream:
        stream.seek(hole * small.manifest.token_bytes)
        stream.write(small.tokens.values.tobytes())
    for name in "sentences", "documents":
        np.append([0, hole // 2], getattr(small, name).values + hole).tofile(folder / f"{name}.bin")
    np.append([0, 1], small.order.values + 2).tofile(folder / "order.bin")
    np.append([0, hole // 2, 2], small.groups | [1, 0, 0]).tofile(folder / "groups.bin")
    manifest = dataclasses.asdict(small.manifest)
    for name, growth in {"tokens": hole, "sentences": 2, "documents": 2, "groups": 1}.items():
        manifest[name] += growth
    zeros = np.full(2 * hole // BLOCK_BYTES, zlib.crc32(bytes(BLOCK_BYTES)))
    rest = [small.path / "tokens.bin", *(folder / f"{name}.bin" for name in ARRAYS[1:])]
    blocks = [
        data[n : n + BLOCK_BYTES] for data in map(Path.read_bytes, rest) for n in range(0, len(data), BLOCK_BYTES)
    ]
    np.append(zeros, list(map(zlib.crc32, blocks))).astype("<u4").tofile(folder / "checksums.bin")
    heldout = {"heldout_documents": small.manifest.documents, "heldout_tokens": small.manifest.tokens}
    write(folder / "corpus.json", json.dumps(manifest | heldout | {"crc32": {}}))

    large = Corpus.open(folder)
    assert (~large.tokens.unchecked).sum() == BLOCKS_PROBED
    assert stream_of(large, nsp=nsp, seq_len=64).epoch_size > hole // 75
    assert stream_of(large, nsp=nsp, seq_len=64).take(np.arange(20) + 2**40).lengths.max() == 64
    rows = rows_of(epoch_of(stream_of(large, split="heldout", nsp=nsp)))
    assert {book.document[ids[1]] for ids, _, _ in rows} <= set(range(100))
