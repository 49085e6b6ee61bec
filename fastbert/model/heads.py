"""The heads that read the encoder's packed rows, and their losses. `model` is a transformers model with that head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbert.model.families import Steps, family_of
from fastbert_kernels import linear_cross_entropy


def _resolve(model: Any, step: Any) -> Any:
    if not isinstance(step, str):
        return step
    # `_modules` skips nn.Module's slow attribute lookup.
    for name in step.split("."):
        model = model._modules[model.base_model_prefix if name == "base_model" else name]
    return model


def _run(model: Any, steps: Steps, rows: Tensor) -> Tensor:
    for step in steps:
        rows = _resolve(model, step)(rows)
    return rows


def task_steps(model: Any) -> Steps:
    """The head of a model for sequence classification, multiple choice, token classification or spans."""
    family, name = family_of(model), type(model).__name__
    others = {"MultipleChoice": family.choice, "TokenClassification": family.token, "QuestionAnswering": family.span}
    return next((steps for head, steps in others.items() if name.endswith(head)), family.sequence)


def output_layer(model: Any) -> nn.Linear:
    """The last linear map of such a head, which has a row for each label."""
    last = _resolve(model, task_steps(model)[-1])
    return [module for module in last.modules() if isinstance(module, nn.Linear)][-1]


def sequence_logits(model: Any, first_rows: Tensor) -> Tensor:
    """Of a head for sequence classification or multiple choice."""
    return _run(model, task_steps(model), first_rows[:, None])


def token_logits(model: Any, rows: Tensor) -> Tensor:
    return _run(model, family_of(model).token, rows)


def span_logits(model: Any, rows: Tensor) -> Tensor:
    """[rows, 2]: that an answer starts there, and that it ends there."""
    return _run(model, family_of(model).span, rows)


def next_sentence_logits(model: Any, first_rows: Tensor) -> Tensor:
    return _run(model, family_of(model).next_sentence, first_rows[:, None])


def masked_lm_logits(model: Any, rows: Tensor) -> Tensor:
    return _run(model, family_of(model).masked_lm, rows)


def decoder_of(model: Any) -> Any:
    """The masked-LM head's map to the vocabulary."""
    return _resolve(model, family_of(model).masked_lm[-1])


def masked_lm_loss_sum(model: Any, rows: Tensor, labels: Tensor) -> Tensor:
    """Over the given rows, with no full logits."""
    decoder, hidden = decoder_of(model), _run(model, family_of(model).masked_lm[:-1], rows)
    return linear_cross_entropy(hidden, decoder.weight, decoder.bias, labels, reduction="sum", select_rows=False)


def class_loss_sum(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Cross-entropy in at least fp32, over the rows whose label is not ignored."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels, class_weights, reduction="sum")
