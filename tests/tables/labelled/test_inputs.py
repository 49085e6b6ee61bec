"""Sequences, against transformers' tokenizers."""

from itertools import product

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from fastbert.data.examples import text_examples
from fastbert.data.inputs import Splitter, window_starts
from fastbert.data.tokenizer import load_tokenizer
from fastbert.tables.labelled.texts import Texts
from tests import awkward
from tests.families import family_model
from tests.finetuning import source_of


def inputs_of(splitter, texts):
    return text_examples([Texts("", {}, texts, "")], source_of(["a"], labelled=False), splitter).inputs


@given(st.integers(0, 100), st.integers(1, 30), st.integers(1, 40))
def test_windows_skip_nothing(length, room, stride):
    starts = window_starts(length, room, stride)
    assert {n for start in starts for n in range(start, min(start + room, length))} == set(range(length))


@pytest.mark.xfail(tokenizers.__version__ == "0.23.2", reason="it takes two texts beyond the limit to be equally long")
@pytest.mark.parametrize(("seq_len", "side"), [(10, "right"), (11, "right"), (10, "left"), (11, "left")])
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(bert, family, seq_len, side):
    tokenizer = AutoTokenizer.from_pretrained(family_model(bert, family), truncation_side=side)
    splitter, counts = Splitter(tokenizer, seq_len), [1, 3, 4, 7, 8, 9, 12]
    long = ["北京" * 2000, "cat" * 1000 + " dog" * 200, "a" + " " * 3000 + "cats  sat " * 300]
    sizes = [*product(counts, counts), (230, 231), (231, 230)]
    pairs = [["cat " * a, "dog " * b] for a, b in sizes]
    for texts in [*pairs, *([text] for text in long), *([text, "a dog"] for text in long)]:
        inputs, wanted = inputs_of(splitter, texts), tokenizer(*texts, truncation=True, max_length=seq_len)
        assert inputs.ids.tolist() == wanted["input_ids"]
        assert inputs.type_ids.tolist() == wanted.get("token_type_ids", [0] * len(inputs.ids))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_text_is_not_tokenized_whole(bert, side):
    splitter, sizes = Splitter(AutoTokenizer.from_pretrained(bert, truncation_side=side), 64), []
    ids = splitter.ids
    splitter.ids = lambda texts: ids(text for text in texts if not sizes.append(len(text)))
    assert inputs_of(splitter, ["the cat sat " * 1_000_000, "a dog"]).lengths.tolist() == [64]
    assert sum(sizes) < 10_000


@pytest.mark.parametrize("options", [{}, {"truncation_side": "left"}, {"split_special_tokens": True}], ids=str)
@pytest.mark.parametrize("kind", awkward.KINDS)
def test_any_text_gives_the_ids_of_the_models_own_tokenizer(bert, kind, options):
    folder = awkward.saved_tokenizer(bert, kind, **options)
    stock, ours = AutoTokenizer.from_pretrained(folder), load_tokenizer(folder)
    splitters = [Splitter(ours, seq_len) for seq_len in (12, 13, 200)]

    @given(st.lists(awkward.texts(), min_size=1, max_size=2), st.sampled_from([1, 1, 150]))
    @example(["a <e1> cat </e1> [SEP] </s> 北京在哪里"], 1)
    @example(["cat ", ""], 150)
    @example(["", "cat"], 1)
    def check(texts, repeats):
        texts = [texts[0] * repeats, *texts[1:]]
        for splitter in splitters:
            inputs, wanted = inputs_of(splitter, texts), stock(*texts, truncation=True, max_length=splitter.seq_len)
            assert inputs.ids.tolist() == wanted["input_ids"]
            assert inputs.type_ids.tolist() == wanted.get("token_type_ids", [0] * len(inputs.ids))

    check()
