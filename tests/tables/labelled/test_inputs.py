"""Sequences, against transformers' tokenizers."""

from itertools import product

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from fastbert.data.examples import text_examples
from fastbert.data.inputs import Splitter, window_starts
from fastbert.tables.labelled.texts import Texts
from tests.families import family_model
from tests.finetuning import source_of


def inputs_of(splitter, texts):
    return text_examples([Texts("", {}, texts, "")], source_of(["a"], labelled=False), splitter).inputs


@given(st.integers(0, 100), st.integers(1, 30), st.integers(1, 40))
def test_windows_skip_nothing(length, room, stride):
    starts = window_starts(length, room, stride)
    assert {n for start in starts for n in range(start, min(start + room, length))} == set(range(length))


@pytest.mark.xfail(tokenizers.__version__ == "0.23.2", reason="it takes two texts beyond the limit to be equally long")
@pytest.mark.parametrize("seq_len", [10, 11])
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(bert, family, seq_len):
    tokenizer = AutoTokenizer.from_pretrained(family_model(bert, family))
    splitter, counts = Splitter(tokenizer, seq_len), [1, 3, 4, 7, 8, 9, 12]
    awkward = ["北京" * 2000, "cat" * 1000 + " dog" * 200, "a" + " " * 3000 + "cats  sat " * 300]
    sizes = [*product(counts, counts), (230, 231), (231, 230)]
    pairs = [["cat " * a, "dog " * b] for a, b in sizes]
    for texts in [*pairs, *([text] for text in awkward), *([text, "a dog"] for text in awkward)]:
        inputs, wanted = inputs_of(splitter, texts), tokenizer(*texts, truncation=True, max_length=seq_len)
        assert inputs.ids.tolist() == wanted["input_ids"]
        assert inputs.type_ids.tolist() == wanted.get("token_type_ids", [0] * len(inputs.ids))


def test_a_long_text_is_not_tokenized_whole(bert):
    splitter, sizes = Splitter(AutoTokenizer.from_pretrained(bert), 64), []
    ids = splitter.ids
    splitter.ids = lambda texts: ids(text for text in texts if not sizes.append(len(text)))
    assert inputs_of(splitter, ["the cat sat " * 1_000_000, "a dog"]).lengths.tolist() == [64]
    assert sum(sizes) < 10_000


def test_a_typed_sep_is_text(bert):
    tokenizer = AutoTokenizer.from_pretrained(bert)
    tokens = tokenizer.convert_ids_to_tokens(inputs_of(Splitter(tokenizer, 16), ["cat [SEP] dog"]).ids)
    assert tokens == ["[CLS]", "cat", "[", "sep", "]", "dog", "[SEP]"]
    tokenizer = AutoTokenizer.from_pretrained(family_model(bert, "xlm-roberta"))
    ids = inputs_of(Splitter(tokenizer, 32), ["cat </s> <pad> dog"]).ids.tolist()
    assert (ids.count(tokenizer.sep_token_id), ids.count(tokenizer.pad_token_id)) == (1, 0)
