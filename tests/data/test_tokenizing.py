import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoTokenizer,
    BertConfig,
    BertTokenizer,
    PreTrainedTokenizerFast,
    RobertaTokenizer,
    XLMRobertaTokenizer,
)

from fastbert.data.corpus import parts
from fastbert.data.corpus.encoder import Encoder
from fastbert.data.corpus.words import split_sentences
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings
from fastbert.data.tokenizer import (
    SPECIAL_TOKENS,
    bert_tokenizer,
    load_tokenizer,
    prose_definition,
    tokenizer_difference,
)
from fastbert.errors import InputError
from tests import awkward
from tests.data.corpora import FIRST_ID, SPELLING, ids_of, prepare, prose, rows_of, vocabulary, write
from tests.families import family_model
from tests.finetuning import bert  # noqa: F401

AWKWARD_TEXT = st.lists(st.sampled_from([*"aAé .!?\"'“”(。，《》你好\t\xa0\u2028\u0301", "Dr. ", "[MASK]"])).map(
    "".join
)


def encoder_of(tokenizer):
    return Encoder(prose_definition(tokenizer))


def pieces(corpus, starts):
    return [corpus.tokenizer.decode(piece).strip() for piece in np.split(ids_of(corpus), starts[1:])]


def words_of(corpus):
    return pieces(corpus, np.flatnonzero(corpus.tokens.values < corpus.word_bit))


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
    ids = encoder_of(tokenizer).encode([paragraph], [False]).ids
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


@pytest.mark.parametrize("kind", awkward.KINDS)
def test_added_tokens_stay_whole_in_prose(bert, kind):  # noqa: F811
    marked = AutoTokenizer.from_pretrained(family_model(bert, kind))
    marked.add_special_tokens({"extra_special_tokens": awkward.MARKERS[:2]})
    encoders = [(stock, encoder_of(stock)) for stock in (marked, awkward.with_added_tokens(bert, kind))]

    @given(awkward.texts([*awkward.MARKERS, *awkward.ADDED, *awkward.PLAIN, " ", ". The"]))
    @example("The <e1>cat</e1> is red. Blue is [Q?] Yes.<e1> A catdog 在北京。")
    def check(paragraph):
        for stock, encoder in encoders:
            assert encoder.encode([paragraph], [False]).ids.tolist() == stock.encode(paragraph)[1:-1]

    check()


@pytest.mark.parametrize("kind", ["byte_level", "unigram"])
def test_a_typed_separator_in_prose_is_spelled_out(tmp_path, kind):
    stock, line = byte_level() if kind == "byte_level" else unigram("/pd"), "The </s> <e1>cat<mask> <s><pad>"
    stock.add_special_tokens({"extra_special_tokens": ["<e1>"]})
    stock.save_pretrained(tmp_path / "given")
    corpus = prepare(tmp_path / "out", write(tmp_path / "a.txt", f"{line}\n\n" * 4), tokenizer=str(tmp_path / "given"))
    assert set(ids_of(corpus)) & set(stock.all_special_ids) == {stock.convert_tokens_to_ids("<e1>")}
    assert stock.decode(ids_of(corpus)).replace(" ", "") == line.replace(" ", "") * 4


@pytest.mark.parametrize("words", ["我们 在 图书馆 学习 python 语言 。", "我們 在 圖書館 學習 python 語言 。"])
def test_chinese_words(tmp_path, words):
    text = words.replace(" ", "")
    tokenizer = vocabulary(tmp_path, sorted({*text, *SPELLING}))
    corpus = prepare(tmp_path / "out", write(tmp_path / "a.txt", f"{text}\n\n" * 4), tokenizer=tokenizer)
    assert ids_of(corpus).tolist() == corpus.tokenizer.encode(text * 4, add_special_tokens=False)
    assert [word.replace(" ", "") for word in words_of(corpus)] == words.split() * 4


@pytest.mark.parametrize("size", [32_768, 32_769, 70_000])
def test_large_vocabularies(tmp_path, size):
    tokens = [f"w{number}" for number in range(FIRST_ID, size - 1)] + ["##x"]
    text = write(tmp_path / "a.txt", f"w{size - 2}x w5\n\n" * 4)
    corpus = prepare(tmp_path / "out", text, tokenizer=vocabulary(tmp_path, tokens))
    assert corpus.tokens.values.tolist() == [size - 2, size - 1 + corpus.word_bit, 5] * 4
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
        "bpe": "no tokenizer",
        "list.txt": "lacks",
        "x": "no such",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_tokenizer(tmp_path / name)


def test_the_hub_tokenizer_is_the_published_vocabulary(hub, shared_data):
    published = load_tokenizer(shared_data / "vocab" / "bert-base-uncased")
    assert tokenizer_difference(load_tokenizer(hub("google-bert/bert-base-uncased")), published) is None


def test_a_trained_tokenizer_keeps_the_marks_that_words_differ_by(tmp_path):
    words = ["ガス", "カス", "कुल", "कल", "má", "ma", "мой", "мои"]
    text = write(tmp_path / "a.txt", "\n\n".join(words))
    prepare(tmp_path / "out", text, vocab_size=200).tokenizer.save_pretrained(tmp_path / "model")
    for loader in AutoTokenizer, BertTokenizer:
        stock = loader.from_pretrained(tmp_path / "model")
        assert [stock.decode(stock.encode(word.upper()), skip_special_tokens=True) for word in words] == words
    stripping = bert_tokenizer(stock.convert_ids_to_tokens(range(len(stock))), cased=False)
    assert "accents" in tokenizer_difference(stock, stripping)


def test_a_repeated_line_keeps_every_number_below_the_size(tmp_path):
    text = write(tmp_path / "a.txt", "a b\nc\n\nb\nc\n\nc\na\n\nc\nc")
    corpus = prepare(tmp_path / "out", text, tokenizer=vocabulary(tmp_path, "abac"))
    assert ids_of(corpus)[:3].tolist() == [7, 6, 8]
    assert len(corpus.tokenizer) == len(AutoTokenizer.from_pretrained(corpus.path)) == 9
    assert 5 not in ExampleStream([corpus], "all", ExampleSettings()).take(np.arange(500)).input_ids


@pytest.mark.parametrize(
    ("config", "cat"), [(None, 6), ("{}", 6), ('{"do_lower_case": true}', 5)], ids=["none", "silent", "stated"]
)
def test_casing_is_the_same_by_hub_name_and_as_a_folder(tmp_path, monkeypatch, config, cat):
    folder = tmp_path / "folder"
    vocabulary(folder, ["cat", "Cat"])
    BertConfig().save_pretrained(folder)
    if config:
        write(folder / "tokenizer_config.json", config)
    cached = tmp_path / "cache" / "models--someone--cased"
    shutil.copytree(folder, cached / "snapshots" / ("0" * 40))
    write(cached / "refs" / "main", "0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_tokenizer("someone/cased").encode("Cat") == load_tokenizer(folder).encode("Cat") == [2, cat, 3]


def test_many_unknown_tokens_are_mentioned(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fastbert.data.tokenizer.log.handlers", [caplog.handler])
    prepare(tmp_path / "fine", write(tmp_path / "a.txt", prose()))
    assert "unknown" not in caplog.text
    prepare(tmp_path / "unsuited", write(tmp_path / "b.txt", "a ж\n\nb ж\n\nc ж\n\nd ж"))
    assert "50% of the tokens of" in caplog.text and "b.txt" in caplog.text


DOCUMENT = ["The cat sat. Then it ran.", "我们在图书馆学习。他走了。", "The <mask> end"]
FAMILY_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def byte_level():
    merges = [("T", "h"), ("Th", "e"), ("Ġ", "The"), ("a", "t")]
    tokens = [*FAMILY_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    return RobertaTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=merges)


def unigram(more=""):
    tokens = [*FAMILY_SPECIALS, "▁", "▁The", "at", "图书", *sorted({*"".join(DOCUMENT), *more} - {" "})]
    return XLMRobertaTokenizer(vocab=[(token, -1.0) for token in tokens])


@pytest.mark.parametrize(("make", "english"), [(byte_level, "The cat sat . Then"), (unigram, "The cat sat. Then")])
def test_other_kinds_of_tokenizer(tmp_path, monkeypatch, make, english):
    stock = make()
    stock.save_pretrained(tmp_path / "given")
    text = write(tmp_path / "a.txt", "\n\n".join(["\n".join(DOCUMENT), "The cat", "The end", "It sat"]))
    corpus = prepare(tmp_path / "out", text, tokenizer=str(tmp_path / "given"))
    expected = stock.encode(" ".join(DOCUMENT[:2]) + " The", add_special_tokens=False)
    assert ids_of(corpus)[: len(expected)].tolist() == expected and stock.mask_token_id not in ids_of(corpus)
    assert ids_of(corpus)[corpus.documents.values[1]] == expected[0]
    sentences = ["The cat sat.", "Then it ran.", "我们在图书馆学习。", "他走了。"]
    assert pieces(corpus, corpus.sentences.values)[:4] == sentences
    words = " ".join(words_of(corpus))
    assert words.startswith(english) and " 我们 在 图书馆 学习 。 他 " in words

    with pytest.raises(InputError, match="--nsp false"):
        ExampleStream([corpus], "all", ExampleSettings(nsp=True))
    examples = ExampleStream([corpus], "all", ExampleSettings(nsp=None, whole_word=True)).take(np.arange(50))
    assert examples.next_sentence_label is None and not examples.token_type_ids.any()
    assert {(ids[0], ids[-1]) for ids, _, _ in rows_of(examples)} == {(stock.bos_token_id, stock.eos_token_id)}
    assert stock.mask_token_id in examples.input_ids and not set(examples.labels) & set(stock.all_special_ids)

    monkeypatch.setattr(parts, "PART_CHARACTERS", 1)
    monkeypatch.setattr(parts, "write_parts", write_in_this_process)
    assert prepare(tmp_path / "cut", text, tokenizer=str(tmp_path / "given")).fingerprint == corpus.fingerprint


def write_in_this_process(missing, definition, workers):
    for path, part in missing:
        parts.write_part(path, part, Encoder(definition))
