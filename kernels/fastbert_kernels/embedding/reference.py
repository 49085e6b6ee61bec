"""BERT's embeddings in plain PyTorch. `keep` is a dropout mask shaped like the output."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fastbert_kernels.dropout import reference_dropout
from fastbert_kernels.layer_norm.reference import add_layer_norm


def embed_layer_norm(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    *,
    padding_idx: int | None = None,
    position_padding_idx: int | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-12,
    keep: Tensor | None = None,
) -> Tensor:
    x = F.embedding(ids[0], tables[0], padding_idx)
    if len(tables) == 3:
        x = x + F.embedding(ids[2], tables[2])
    positions = F.embedding(ids[1], tables[1], position_padding_idx)
    return reference_dropout(add_layer_norm(x, positions, weight, bias, eps=eps), dropout_p, keep)
