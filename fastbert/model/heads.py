"""The heads that read the encoder's packed rows, and their losses. `model` is a transformers model with that head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbert_kernels import linear_cross_entropy


def pool(base_model: Any, first_rows: Tensor) -> Tensor:
    """The pooler's output for each sequence's first row."""
    return base_model.pooler(first_rows[:, None])


def sequence_logits(model: Any, first_rows: Tensor) -> Tensor:
    """Of a head for sequence classification or multiple choice."""
    return model.classifier(model.dropout(pool(model.base_model, first_rows)))


def token_logits(model: Any, rows: Tensor) -> Tensor:
    return model.classifier(model.dropout(rows))


def span_logits(model: Any, rows: Tensor) -> Tensor:
    """[rows, 2]: that an answer starts there, and that it ends there."""
    return model.qa_outputs(rows)


def next_sentence_logits(model: Any, first_rows: Tensor) -> Tensor:
    return model.cls.seq_relationship(pool(model.base_model, first_rows))


def masked_lm_logits(model: Any, rows: Tensor) -> Tensor:
    return model.cls.predictions(rows)


def masked_lm_loss_sum(model: Any, rows: Tensor, labels: Tensor) -> Tensor:
    """Over the given rows, with no full logits."""
    predictions = model.cls.predictions
    decoder, hidden = predictions.decoder, predictions.transform(rows)
    return linear_cross_entropy(hidden, decoder.weight, decoder.bias, labels, reduction="sum", select_rows=False)


def class_loss_sum(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy in at least fp32, over the rows whose label is not ignored."""
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, reduction="sum")
