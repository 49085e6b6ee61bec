"""The masked-LM softmax in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Logits held at once. One chunk covers the labels of 32,768 tokens at BERT's vocabulary.
CHUNK_LOGITS = 1 << 28


def chunk_rows(vocabulary: int) -> int:
    return max(16, CHUNK_LOGITS // max(vocabulary, 256) // 16 * 16)


def row_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int) -> Tensor:
    def chunk_losses(rows: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(rows, weight, bias)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(wide, targets, ignore_index=ignore_index, reduction="none")

    size = chunk_rows(weight.shape[0])
    if hidden.shape[0] <= size:
        return chunk_losses(hidden, labels)
    chunks = zip(hidden.split(size), labels.split(size), strict=True)
    # Nothing here is random, and a CUDA graph cannot capture the saving of a generator's state.
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    return torch.cat([checkpoint(chunk_losses, *chunk, **options) for chunk in chunks])


def reduce(losses: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.view(labels.shape)
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean":
        return losses.sum() / (labels != ignore_index).sum().clamp(min=1)
    raise ValueError(f"reduction is mean, sum or none, not {reduction!r}")


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    losses = row_losses(hidden.reshape(-1, hidden.shape[-1]), weight, bias, labels.reshape(-1), ignore_index)
    return reduce(losses, labels, ignore_index, reduction)
