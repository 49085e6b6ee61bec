"""The embeddings of packed tokens."""

from typing import Any

from torch import Tensor

from fastbert.model.batch import PackedTokens
from fastbert.model.families import dropout_rate
from fastbert_kernels import embed_layer_norm


def embed(base_model: Any, tokens: PackedTokens) -> Tensor:
    """The first layer's input, [tokens, width]."""
    embeddings = base_model.embeddings
    words, norm = embeddings.word_embeddings, embeddings.LayerNorm
    tables = (words.weight, embeddings.position_embeddings.weight, embeddings.token_type_embeddings.weight)
    return embed_layer_norm(
        tokens[:3],
        tables,
        norm.weight,
        norm.bias,
        padding_idx=words.padding_idx,
        dropout_p=dropout_rate(embeddings.dropout),
        eps=norm.eps,
    )
