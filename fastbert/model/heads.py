"""The heads that read the encoder's packed rows."""

from typing import Any

from torch import Tensor

from fastbert_kernels import linear_cross_entropy


def pool(bert: Any, first_rows: Tensor) -> Tensor:
    """The pooler's output for each sequence's [CLS] row."""
    return bert.pooler(first_rows[:, None])


def masked_lm_loss_sum(predictions: Any, rows: Tensor, labels: Tensor) -> Tensor:
    """The summed loss of a BertLMPredictionHead over the labelled rows alone."""
    decoder = predictions.decoder
    hidden = predictions.transform(rows)
    return linear_cross_entropy(hidden, decoder.weight, decoder.bias, labels, reduction="sum", select_rows=False)
