"""From names and paths to a model and examples that are known to fit each other."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from transformers import BertConfig, BertForPreTraining

from fastbert.data.corpus.stored import Corpus
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings, Split
from fastbert.data.tokenizer import load_tokenizer, tokenizer_difference
from fastbert.errors import InputError, require
from fastbert.model.loading import SIZES, check_fits, load_config, load_model, sized_config
from fastbert.tasks.pretraining import Scoring, Training

log = logging.getLogger(__name__)
NSP_PARTS = ("bert.pooler.", "cls.seq_relationship.")


def scoring_data(corpora: Sequence[Corpus], split: Split, seq_len: int, nsp: bool, count: int) -> Scoring:
    """The seed and the masking are fixed, so that scores of different runs compare."""
    stream = ExampleStream(corpora, split, ExampleSettings(seq_len=seq_len, nsp=nsp, mask_rate=0.15, seed=0))
    return Scoring(stream, min(count, stream.epoch_size))


def training_data(corpora: Sequence[Corpus], settings: ExampleSettings, count: int) -> tuple[Training, Scoring]:
    losses = ("mlm_loss", "nsp_loss") if settings.nsp else ("mlm_loss",)
    training = Training(ExampleStream(corpora, "train", settings), losses)
    return training, scoring_data(corpora, "heldout", settings.seq_len, settings.nsp, count)


def _fitting_config(name: str, corpus: Corpus, seq_len: int, pairs: bool, **changes: Any) -> BertConfig:
    config = load_config(name, **changes)
    check_fits(config, name, seq_len, len(corpus.tokenizer), pairs)
    try:
        difference = tokenizer_difference(corpus.tokenizer, load_tokenizer(name))
    except InputError:
        # A model saved with no tokenizer leaves only its size to go by. Tables are often padded a little.
        sizes = f"{len(corpus.tokenizer):,} tokens against {config.vocab_size:,} embeddings"
        difference = sizes if config.vocab_size - len(corpus.tokenizer) >= 128 else None
        if not difference:
            log.warning("--model %s has no tokenizer, so only its size was checked against the corpus's", name)
    advice = f"prepare it again with --tokenizer {name}"
    require(not difference, f"the tokenizer of {corpus.path} is not that of --model {name} ({difference}): {advice}")
    return config


def model_to_train(name: str, corpus: Corpus, settings: ExampleSettings, dropout: float | None) -> BertForPreTraining:
    changes = {} if dropout is None else {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    torch.manual_seed(settings.seed)
    if name in SIZES:
        tokens = {"vocab_size": len(corpus.tokenizer), "pad_token_id": corpus.tokenizer.pad_token_id}
        positions = max(512, settings.seq_len)
        model = BertForPreTraining(sized_config(name, max_position_embeddings=positions, **tokens, **changes))
    else:
        config = _fitting_config(name, corpus, settings.seq_len, settings.nsp, **changes)
        model, fresh = load_model(BertForPreTraining, name, config)
        if fresh:
            log.info("--model %s lacks %s, which start from random values", name, ", ".join(sorted(fresh)))
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_(settings.nsp or not parameter_name.startswith(NSP_PARTS))
    return model


def model_to_score(name: str, corpus: Corpus, seq_len: int, nsp: bool | None) -> tuple[BertForPreTraining, bool]:
    """The model, and whether to score it on pairs. A head with random weights is never scored."""
    model, fresh = load_model(BertForPreTraining, name, _fitting_config(name, corpus, seq_len, bool(nsp)))
    require(not any(key.startswith("cls.predictions.") for key in fresh), f"--model {name} has no masked-LM head")
    has_nsp = not any(key.startswith(NSP_PARTS) for key in fresh) and model.config.type_vocab_size > 1
    require(has_nsp or not nsp, f"--nsp true: --model {name} has no head for next-sentence prediction")
    return model, has_nsp if nsp is None else nsp
