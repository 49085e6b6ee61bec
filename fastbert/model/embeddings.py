"""The embeddings of packed tokens."""

from typing import Any

import torch
from torch import Tensor

from fastbert.model.batch import PackedTokens
from fastbert.model.families import dropout_rate, embedding_parts, family_of
from fastbert_kernels import embed_layer_norm


def embed(base_model: Any, tokens: PackedTokens) -> Tensor:
    """The first layer's input, [tokens, width]. The tokens' positions count from 0 in each sequence."""
    ids, positions = tokens.input_ids, tokens.position_ids
    if family_of(base_model).counts_positions:
        pad_id = base_model.embeddings.padding_idx
        counted = (ids != pad_id).long()
        before = counted.cumsum(0) - counted
        # A slack token has position 0, so it is a sequence of its own and stays inside the table.
        firsts = torch.arange(len(ids), device=ids.device) - positions
        positions = (before - before.index_select(0, firsts) + 1) * counted + pad_id
    return embed_at(base_model, ids, positions, tokens.token_type_ids)


def embed_at(base_model: Any, ids: Tensor, positions: Tensor, segments: Tensor) -> Tensor:
    """As `embed`, where `positions` are rows of the model's table. A model with no segments ignores `segments`."""
    parts = embedding_parts(base_model)
    lookups, tables = [ids, positions], [parts.words.weight, parts.positions.weight]
    if parts.segments is not None:
        lookups.append(segments)
        # Every token is of task 0, so that row can join the segments'.
        tables.append(parts.segments.weight if parts.tasks is None else parts.segments.weight + parts.tasks.weight[0])
    rows = embed_layer_norm(
        lookups,
        tables,
        parts.norm.weight,
        parts.norm.bias,
        padding_idx=parts.words.padding_idx,
        position_padding_idx=parts.positions.padding_idx,
        dropout_p=dropout_rate(parts.dropout),
        eps=parts.norm.eps,
    )
    return rows if parts.projection is None else parts.projection(rows)
