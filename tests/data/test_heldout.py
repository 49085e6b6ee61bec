"""Nothing that is scored is trained on."""

import numpy as np
import pytest

from fastbert.data.corpus.heldout import TextHash, is_heldout
from fastbert.data.sampling.documents import Documents, split_documents
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings
from fastbert.tasks.pretraining_setup import scoring_data, start_training
from tests.data.corpora import as_version_1, prepare, prose, texts_of, write

DOCUMENTS = prose(400).strip().split("\n\n")


def corpus_of(folder, documents, **options):
    return prepare(folder, write(folder.with_suffix(".txt"), "\n\n".join(documents)), **options)


def texts(corpus, split="heldout"):
    return texts_of(Documents(corpus, split))


def test_a_document_keeps_its_side_as_the_corpus_grows_and_its_vocabulary_changes(tmp_path):
    small = corpus_of(tmp_path / "small", DOCUMENTS[:150], vocab_size=60)
    grown = corpus_of(tmp_path / "grown", DOCUMENTS[::-1], vocab_size=90)
    assert set(texts(small)) < set(texts(grown)) and set(texts(small, "train")) < set(texts(grown, "train"))
    assert grown.manifest.heldout_documents == pytest.approx(20, abs=8)


def test_copies_go_together_however_they_are_spaced_and_cased(tmp_path):
    corpus = corpus_of(tmp_path / "out", DOCUMENTS[:99] + [text.upper().replace("\n", "  ") for text in DOCUMENTS[:99]])
    assert texts(corpus)[::2] == texts(corpus)[1::2] and not set(texts(corpus)) & set(texts(corpus, "train"))


def test_small_corpora_have_two_documents_a_side_and_train_on_their_giant(tmp_path, monkeypatch):
    for share in 0, 0.5, 0.99:
        monkeypatch.setattr("fastbert.data.corpus.heldout.HELDOUT_SHARE", share)
        corpus = corpus_of(tmp_path / f"{share * 100:.0f}", ["\n".join(DOCUMENTS[10:30]), *DOCUMENTS[:3] * 2])
        heldout, train = texts(corpus), texts(corpus, "train")
        assert min(len(heldout), len(train)) >= 2 and not set(heldout) & set(train)
        assert max(map(len, heldout)) < max(map(len, train)) / 4


def test_a_model_is_never_scored_on_a_giant_that_it_trained_on_before_the_corpus_grew(tmp_path):
    giants = ("\n".join(DOCUMENTS[start : start + 4]) for start in range(200, 390))
    giant = next(text for text in giants if is_heldout(0, np.array([TextHash.of(text).value]), np.empty(0)))
    small = corpus_of(tmp_path / "small", [giant, *DOCUMENTS[:6]])
    grown = corpus_of(tmp_path / "grown", [giant, *DOCUMENTS[:150]])
    (moved,) = set(texts(small, "train")) & set(texts(grown))
    model = start_training("tiny", [small], ExampleSettings(nsp=False), None).model
    assert [len(noted.split()) for noted in model.config.fastbert_corpora.values()] == [1]
    for corpus, wanted in ((small, texts(small)), (grown, sorted(set(texts(grown)) - {moved}))):
        (cutter,) = scoring_data([corpus], "heldout", 32, False, 9, model.config).stream.cutters
        assert texts_of(cutter.documents) == wanted


@pytest.fixture
def overlapping(tmp_path):
    """The small ones hold out documents that the rule would not, and that the large one therefore trains on."""
    slices = {"large": slice(150), "small": slice(3, 9), "other": slice(6, 16)}
    corpora = [corpus_of(tmp_path / name, DOCUMENTS[part]) for name, part in slices.items()]
    assert set(texts(corpora[1])) & set(texts(corpora[0], "train"))
    return corpora


def all_texts(corpora, split):
    return {text for documents in split_documents(corpora, split) for text in texts_of(documents)}


def test_what_one_corpus_holds_out_is_not_trained_on_through_another(overlapping):
    heldout = {text for corpus in overlapping for text in texts(corpus)}
    assert all_texts(overlapping, "heldout") == heldout
    assert all_texts(overlapping, "train") == set(texts(overlapping[0], "all")) - heldout
    for nsp in True, False:
        stream = ExampleStream(overlapping, "train", ExampleSettings(nsp=nsp))
        examples = stream.take(np.arange(2 * stream.epoch_size))
        examples.input_ids[examples.label_rows] = examples.labels
        seen = overlapping[0].tokenizer.decode(examples.input_ids)
        assert not any(text[:25] in seen for text in heldout)


def test_version_1_corpora_keep_their_training_documents_and_score_none_of_them(overlapping):
    old = list(map(as_version_1, overlapping))
    train = [texts(corpus, "train") for corpus in old]
    assert list(map(texts_of, split_documents(old, "train"))) == train
    assert all_texts(old, "heldout") == set(texts(old[0], "all")).difference(*train) != set()
    assert ExampleStream(old, "heldout", ExampleSettings()).take(np.arange(20)).lengths.min() > 3
