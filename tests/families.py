"""A small pre-trained model of each family, with the kind of tokenizer that the family has."""

import functools
import json

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests import labelled_files as files

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "ernie", "bert with unigram"]
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
WORDS = [*files.WORDS, "Anna", "París"]


def _bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), "在 哪 里 北 京"], trainer)
    model = json.loads(backend.to_str())["model"]
    mask = hf.AddedToken("<mask>", lstrip=True, special=True)
    return hf.RobertaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), mask_token=mask)


def _unigram():
    pieces = [*(f"▁{word}" for word in WORDS), *sorted(set("".join(WORDS) + "▁?.在哪里北京"))]
    return hf.XLMRobertaTokenizer(vocab=[*((token, 0.0) for token in SPECIALS), *((piece, -1.0) for piece in pieces)])


@functools.cache
def family_model(bert, family):
    """Its folder, beside that of the `bert` fixture."""
    if family == "bert":
        return bert
    folder, kind = bert.with_name(f"small-{family}"), family.split()[0]
    if family in ("distilbert", "electra", "ernie"):
        vocabulary = {token: number for number, token in enumerate(files.VOCABULARY)}
        tokenizer = (hf.DistilBertTokenizer if family == "distilbert" else hf.BertTokenizer)(vocab=vocabulary)
    else:
        tokenizer = _bpe() if family == "roberta" else _unigram()
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.3}
    shape |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 32, "max_position_embeddings": 66}
    shape |= {"type_vocab_size": 1} if kind in ("roberta", "xlm-roberta", "camembert") else {}
    config = hf.AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **shape)
    torch.manual_seed(0)
    hf.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
