import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, BertConfig, PreTrainedTokenizerFast

from fastbert.data.corpus.encoder import Encoder
from fastbert.data.corpus.sentences import split_sentences
from fastbert.data.tokenizer import (
    SPECIAL_TOKENS,
    bert_tokenizer,
    load_tokenizer,
    plain_definition,
    tokenizer_difference,
)
from fastbert.errors import InputError
from tests.data.corpora import FIRST_ID, SPELLING, ids_of, prepare, prose, vocabulary, write

AWKWARD_TEXT = st.lists(st.sampled_from([*"aAé .!?\"'“”(。，《》你好\t\xa0\u2028\u0301", "Dr. ", "[MASK]"])).map(
    "".join
)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Li paid $3.50 in the U.S. capital. ", "Why? ", "Nobody knows."],
        ["他说：「你好。」", "她答：『好！』", "真的吗?", "版本3.5见www.a.com。"],
        ["《你好！中国》是节目。", "他喊“快跑！”，然后走了。", "他叫约翰·F.肯尼迪。"],
        ["学校（又名二中)很大。", "它建于1918年。", "校舍（已拆）不在了。"],
        ["这是中文。", "This is English. ", "So is this."],
        ["“We sail today. ", *["Nobody stays behind on this long and perilous voyage. "] * 8, "Go.”"],
        ["Plan A . ", "Then more."],
    ],
)
def test_sentences(sentences):
    assert split_sentences("".join(sentences).replace("A .", "A\xa0.")) == sentences


@pytest.mark.parametrize("added", [[], ["a a"]])
@given(paragraph=AWKWARD_TEXT)
def test_splitting_and_remembering_words_change_no_id(added, paragraph):
    tokenizer = bert_tokenizer([*SPECIAL_TOKENS, *SPELLING, "你"], cased=False)
    tokenizer.add_tokens(added)
    paragraph += " a a"
    ids, _ = Encoder(plain_definition(tokenizer)).encode(split_sentences(paragraph))
    assert ids.tolist() == tokenizer.encode(paragraph, add_special_tokens=False, split_special_tokens=True)


def test_literal_special_tokens_stay_text_and_saved_truncation_is_ignored(tmp_path):
    tokenizer = load_tokenizer(vocabulary(tmp_path / "given"))
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.save_pretrained(tmp_path / "given")
    corpus = prepare(
        tmp_path / "out", write(tmp_path / "a.txt", "[MASK] [SEP]\n\n" * 4), tokenizer=str(tmp_path / "given")
    )
    assert ids_of(corpus).min() >= FIRST_ID
    assert tokenizer.decode(ids_of(corpus)).replace(" ", "") == "[mask][sep]" * 4


@pytest.mark.parametrize("words", ["我们 在 图书馆 学习 python 语言 。", "我們 在 圖書館 學習 python 語言 。"])
def test_chinese_words(tmp_path, words):
    text = words.replace(" ", "")
    tokenizer = vocabulary(tmp_path, sorted({*text, *SPELLING}))
    corpus = prepare(tmp_path / "out", write(tmp_path / "a.txt", f"{text}\n\n" * 4), tokenizer=tokenizer)
    assert ids_of(corpus).tolist() == corpus.tokenizer.encode(text * 4, add_special_tokens=False)
    found = np.split(ids_of(corpus), np.flatnonzero(corpus.tokens < corpus.word_bit)[1:])
    assert [corpus.tokenizer.decode(word).replace(" ", "") for word in found] == words.split() * 4


@pytest.mark.parametrize("size", [32_768, 32_769, 70_000])
def test_large_vocabularies(tmp_path, size):
    tokens = [f"w{number}" for number in range(FIRST_ID, size - 1)] + ["##x"]
    text = write(tmp_path / "a.txt", f"w{size - 2}x w5\n\n" * 4)
    corpus = prepare(tmp_path / "out", text, tokenizer=vocabulary(tmp_path, tokens))
    assert corpus.tokens.tolist() == [size - 2, size - 1 + corpus.word_bit, 5] * 4
    assert ids_of(corpus).max() == size - 1


@pytest.mark.parametrize("cased", [False, True])
def test_a_trained_tokenizer_is_reproducible_and_loads_in_transformers(tmp_path, cased):
    text = write(tmp_path / "a.txt", prose(30))
    first, second = (prepare(tmp_path / name, text, vocab_size=200, cased=cased) for name in "ab")
    assert first.fingerprint == second.fingerprint and first.manifest.unknown_tokens == 0
    first.tokenizer.save_pretrained(tmp_path / "saved")
    stock = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert len(stock) == 200 and sorted(stock.all_special_tokens) == sorted(SPECIAL_TOKENS)
    assert stock.encode(prose(30), add_special_tokens=False) == ids_of(first).tolist()
    assert (stock.tokenize("Abc") != stock.tokenize("abc")) == cased


def test_a_bare_vocabulary_keeps_odd_tokens_and_tells_its_casing(tmp_path):
    path = write(tmp_path / "vocab.txt", "\r\n".join([*SPECIAL_TOKENS, "\u2028", "<S>", "cat"]).encode("utf-8-sig"))
    assert load_tokenizer(path).encode("Cat") == [2, 7, 3]
    assert load_tokenizer(vocabulary(tmp_path, ["cat", "Cat"])).encode("Cat") == [2, 6, 3]


def test_tokenizer_difference(tmp_path):
    ab, ba = (vocabulary(tmp_path / order, order) for order in ("ab", "ba"))
    load_tokenizer(ab).save_pretrained(tmp_path / "saved")
    assert tokenizer_difference(load_tokenizer(ab), load_tokenizer(tmp_path / "saved")) is None
    assert "vocabularies" in tokenizer_difference(load_tokenizer(ab), load_tokenizer(ba))
    assert "cased" in tokenizer_difference(load_tokenizer(ab), load_tokenizer(tmp_path / "saved", cased=True))


def test_unusable_tokenizers_are_refused(tmp_path):
    BertConfig().save_pretrained(tmp_path / "model")
    write(tmp_path / "hollow" / "tokenizer_config.json", '{"tokenizer_class": "BertTokenizer"}')
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())).save_pretrained(tmp_path / "bpe")
    write(tmp_path / "list.txt", "a\nb\n")
    causes = {
        "model": "no tokenizer",
        "hollow": "no tokenizer",
        "bpe": "WordPiece",
        "list.txt": "lacks",
        "x": "no such",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_tokenizer(tmp_path / name)


def test_the_hub_tokenizer_is_the_published_vocabulary(hub, shared_data):
    published = load_tokenizer(shared_data / "vocab" / "bert-base-uncased")
    assert tokenizer_difference(load_tokenizer(hub("google-bert/bert-base-uncased")), published) is None
