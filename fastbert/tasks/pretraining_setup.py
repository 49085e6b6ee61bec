"""From a model's name and some corpora to a model and pre-training examples that are known to fit each other."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import BertForPreTraining

from fastbert.data.corpus.stored import Corpus
from fastbert.data.sampling.documents import Documents
from fastbert.data.sampling.seen import note_corpora, seen_documents
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings, Split
from fastbert.data.tokenizer import load_tokenizer, marks_segments, tokenizer_difference
from fastbert.errors import InputError, require
from fastbert.model import loading
from fastbert.model.initialization import start_from_neighbours
from fastbert.model.randomness import own_random_numbers
from fastbert.tables.labelled.options import Options
from fastbert.tables.read.sources import warn_of_unknown
from fastbert.tasks.pretraining import Scoring, Training
from fastbert.tasks.setup import Start, has_trained_nsp, model_fingerprint
from fastbert.tasks.tokenizing import tokenize_as_trained, tokenizer_fingerprint

log = logging.getLogger(__name__)
# --init neighbours counts at most this many rows of this length: 8 million tokens.
COUNTED_ROWS, COUNTED_LENGTH = 16_384, 512


def scoring_data(
    corpora: Sequence[Corpus], split: Split, seq_len: int, nsp: bool, count: int, config: Any = None
) -> Scoring:
    """The seed and the masking are fixed, so that scores of different runs compare. `config` is the model's."""
    for corpus in corpora:
        warn_of_unknown(corpus.manifest.unknown_tokens, corpus.manifest.tokens, str(corpus.path))

    def left_out(documents: Documents) -> list[int]:
        if seen := seen_documents(config, documents) if split == "heldout" else []:
            counts = f"{len(seen)} of the {documents.count} held-out documents of {documents.corpus.path}"
            log.warning("the model was trained on %s, through another corpus: they are not scored", counts)
        return seen

    stream = ExampleStream(corpora, split, ExampleSettings(seq_len=seq_len, nsp=nsp, mask_rate=0.15, seed=0), left_out)
    return Scoring(stream, min(count, stream.epoch_size))


def can_predict_next_sentences(name: str, corpus: Corpus) -> bool:
    has_head = name in loading.SIZES or loading.has_next_sentence(loading.load_config(name))
    return has_head and marks_segments(corpus.tokenizer)


def _fitting_config(name: str, corpus: Corpus, seq_len: int, pairs: bool) -> Any:
    config = loading.load_config(name)
    loading.check_fits(config, name, seq_len, len(corpus.tokenizer), pairs)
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


def start_training(name: str, corpora: Sequence[Corpus], settings: ExampleSettings, dropout: float | None) -> Start:
    tokenizer, new = corpora[0].tokenizer, name in loading.SIZES
    if new:
        tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
        config = loading.sized_config(name, max_position_embeddings=max(512, settings.seq_len), **tokens)
    else:
        # Any length fits, since the model can be lengthened.
        config = _fitting_config(name, corpora[0], 0, bool(settings.nsp))
    losses = ("mlm_loss", "nsp_loss") if settings.nsp else ("mlm_loss",)
    training = Training(ExampleStream(corpora, "train", settings), losses)
    if dropout is not None:
        loading.set_dropout(config, dropout)
    Options(pretrained=True).save(config)
    note_corpora(config, (cutter.documents for cutter in training.stream.cutters))
    contents = tokenizer_fingerprint(tokenizer)
    generator = torch.Generator().manual_seed(settings.seed)
    if new:
        with own_random_numbers(generator):
            model = BertForPreTraining(config)
    else:
        model, fresh = loading.load_model(loading.model_class(config, "PreTraining"), name, config, generator)
        contents |= model_fingerprint(name, model, fresh)
        if fresh:
            log.info("--model %s lacks %s, which start from random values", name, ", ".join(sorted(fresh)))
        if settings.seq_len > (positions := loading.usable_positions(config)):
            log.info("--model %s has %d positions, which are repeated up to --seq_len and learn on", name, positions)
            loading.lengthen(model, settings.seq_len)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(settings.nsp or not key.startswith(loading.next_sentence_prefixes(model)))
    return Start(model, training, contents, generator=generator)


def tokenizer_to_save(name: str, corpus: Corpus, config: Any, seq_len: int) -> Any:
    """The model's own, which has the corpus's ids, and may have another length or side to cut at."""
    tokenizer, positions = corpus.tokenizer, loading.usable_positions(config)
    tokenizer.model_max_length = positions
    with contextlib.suppress(InputError):
        tokenizer = tokenizer if name in loading.SIZES else load_tokenizer(name)
    tokenize_as_trained(tokenizer, seq_len, positions, words=False)
    return tokenizer


def count_neighbours(
    model: Any, corpora: Sequence[Corpus], seed: int, generator: torch.Generator | None = None
) -> None:
    """--init neighbours. It reads the training stream, so no held-out text is counted."""
    log.info("counting neighbours for the first weights")
    stream = ExampleStream(corpora, "train", ExampleSettings(seq_len=COUNTED_LENGTH, nsp=False, seed=seed))
    rows = stream.take(np.arange(min(COUNTED_ROWS, stream.epoch_size)))
    rows.input_ids[rows.label_rows] = rows.labels
    with own_random_numbers(generator or torch.Generator()):
        start_from_neighbours(model, torch.from_numpy(rows.input_ids), corpora[0].tokenizer.all_special_ids)


def save_usual_dropout(model: Any) -> None:
    """The modules keep their rates. Fine-tuning takes the config's, and would overfit on a recipe's 0."""
    loading.set_dropout(model.config, type(model.config)().hidden_dropout_prob)


def default_split(name: str, config: Any) -> Split:
    """A corpus that has grown still holds the documents that were trained on, so no fingerprint can clear it."""
    folder = Path(name).resolve()
    # A model from before the mark was saved may still lie in its run's folder, or in a checkpoint there.
    in_run = folder.name == "model" and any((run / "run.json").is_file() for run in folder.parents[:3:2])
    return "heldout" if in_run or Options.load(config, name).pretrained else "all"


def model_to_score(name: str, corpus: Corpus, seq_len: int, nsp: bool | None) -> tuple[Any, bool]:
    """The model, and whether to score it on pairs. A head with random weights is never scored."""
    config = _fitting_config(name, corpus, seq_len, bool(nsp))
    model, fresh = loading.load_model(loading.model_class(config, "PreTraining"), name, config)
    headless = any(key.startswith(loading.masked_lm_prefixes(model)) for key in fresh)
    require(not headless, f"--model {name} has no masked-LM head")
    has_nsp = has_trained_nsp(model, fresh)
    require(has_nsp or not nsp, f"--nsp true: --model {name} has no head for next-sentence prediction")
    return model, has_nsp and marks_segments(corpus.tokenizer) if nsp is None else nsp
