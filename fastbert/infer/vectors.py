"""A model's vectors for a user's rows."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch
from tokenizers import normalizers

from fastbert.errors import require
from fastbert.infer.rows import not_finite, run_parts
from fastbert.infer.runner import Runner
from fastbert.infer.sentence_model import Normalize, SentenceModel, read_sentence_model
from fastbert.infer.writing import json_line
from fastbert.model import loading
from fastbert.settings import EmbedSettings
from fastbert.tables.labelled.source import TaskSource
from fastbert.tasks.embed import Embed
from fastbert.tasks.tokenizing import load_splitter

# Each has a vector for every token.
TOKEN_PART_ROWS = 64


def load_embedder(settings: EmbedSettings) -> tuple[Any, Embed, SentenceModel]:
    """The encoder, how it is read, and what follows it. A flag overrules the model's folder."""
    folder = read_sentence_model(settings.model, with_modules=settings.pooling is None)
    config = loading.load_config(folder.encoder)
    own_length = folder.seq_len and min(folder.seq_len, loading.usable_positions(config))
    splitter = load_splitter(folder.encoder, config, own_length if settings.seq_len is None else settings.seq_len)
    if folder.lower_case:
        steps = filter(None, [normalizers.Lowercase(), splitter.backend.normalizer])
        splitter.backend.normalizer = normalizers.Sequence(list(steps))
    depths = settings.depths(config.num_hidden_layers)
    dense = any(isinstance(module, torch.nn.Sequential) for module in folder.modules)
    require(not dense or len(depths) == 1, f"--model {settings.model} maps one layer's vectors: give --pooling too")
    if settings.normalize is False and folder.modules and isinstance(folder.modules[-1], Normalize):
        folder.modules.pop()
    model, _ = loading.load_model(loading.model_class(config, None), folder.encoder, config)
    return model, Embed(config, splitter, settings.pooling or folder.pooling, depths, folder.prompt), folder


def vector_blocks(
    runner: Runner, objective: Embed, folder: SentenceModel, source: TaskSource, index: IO[bytes] | None
) -> Iterator[np.ndarray]:
    """Each part's vectors. `index` gets a line for each text, with its tokens and the rows of their vectors."""
    end = 0
    for examples, vectors in run_parts(runner, objective, source, None if objective.pooled else TOKEN_PART_ROWS):
        if index:
            for record, tokens in zip(examples.records, objective.tokens(examples), strict=True):
                start, end = end, end + len(tokens)
                index.write(json_line(record.identity | {"start": start, "end": end, "tokens": tokens}))
        vectors = torch.nn.Sequential(*folder.modules)(vectors)[:, : folder.width]
        if not vectors.isfinite().all():
            raise not_finite(runner.model)
        yield (Normalize()(vectors) if source.settings.normalize else vectors).numpy()
