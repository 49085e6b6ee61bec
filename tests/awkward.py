"""Tokenizers as people change them, and texts on which tokenizers differ."""

import functools

from hypothesis import strategies as st
from transformers import AddedToken, AutoTokenizer

from tests.families import family_model

KINDS = ["bert", "roberta", "xlm-roberta"]
MARKERS = ["<e1>", "</e1>", "[Q?]"]
ADDED = ["catdog", "red. Blue", "在北"]
TYPED = ["[SEP]", "[CLS]", "[MASK]", "[PAD]", "[UNK]", "<s>", "</s>", "<pad>", "<mask>", "<unk>"]
PLAIN = ["cat", " dog", " Anna", "París", "s", ".", "? ", "'s", "北京", "在哪里", "。", "서울", "😀", "e\u0301"]
BLANK = [" ", "  ", "\n", "\t", "\xa0", "\u200b", "\u3000"]


def texts(pieces=(*MARKERS, *ADDED, *TYPED, *PLAIN, *BLANK), most=14):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=most).map("".join)


def with_added_tokens(bert, kind, **options):
    tokenizer = AutoTokenizer.from_pretrained(family_model(bert, kind), **options)
    tokenizer.add_special_tokens({"extra_special_tokens": MARKERS})
    tokenizer.add_tokens([AddedToken(ADDED[0], single_word=True), AddedToken(ADDED[1], lstrip=True), ADDED[2]])
    return tokenizer


@functools.cache
def saved_tokenizer(bert, kind, **options):
    """The folder of one with added tokens."""
    folder = bert.with_name("-".join(["added", kind, *options, *map(str, options.values())]))
    with_added_tokens(bert, kind, **options).save_pretrained(folder)
    return folder
