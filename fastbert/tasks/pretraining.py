"""Pre-training: masked language modelling and next-sentence prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbert.data.sampling.stream import ExampleStream, MaskedExamples
from fastbert.model.batch import IGNORED, Batch
from fastbert.model.bert import class_loss_sum, encode, masked_lm_logits, masked_lm_loss_sum, next_sentence_logits
from fastbert.tasks.task import first_rows

# Rows of logits that evaluation holds at once.
SCORED_ROWS = 1024


def to_batch(examples: MaskedExamples) -> Batch:
    """A loss reads the [CLS] rows and the masked ones."""
    rows = np.union1d(examples.lengths.cumsum() - examples.lengths, examples.label_rows)
    pairs = () if examples.next_sentence_label is None else (len(examples.lengths),)
    return Batch.pack(
        examples.input_ids,
        examples.token_type_ids,
        examples.lengths,
        counts=(len(examples.labels), *pairs),
        read_rows=rows,
        token_labels=examples.labels,
        label_rows=np.searchsorted(rows, examples.label_rows),
        targets=examples.next_sentence_label,
    )


def _read(model: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The masked rows, and the NSP logits if the batch has pairs."""
    hidden = encode(model.base_model, batch.tokens, batch.rows)
    masked = hidden.index_select(0, batch.label_rows)
    if batch.targets is None:
        return masked, None
    return masked, next_sentence_logits(model, first_rows(hidden, batch)).float()


def loss_sums(model: Any, batch: Batch) -> Tensor:
    masked, nsp_logits = _read(model, batch)
    sums = [masked_lm_loss_sum(model, masked, batch.token_labels)]
    if nsp_logits is not None:
        sums.append(class_loss_sum(nsp_logits, batch.targets))
    return torch.stack(sums)


def _tally(logits: Tensor, labels: Tensor) -> Tensor:
    right, real = logits.argmax(1) == labels, labels != IGNORED
    return torch.stack([class_loss_sum(logits, labels), right.sum(), real.sum()])


def tallies(model: Any, batch: Batch) -> Tensor:
    """For MLM, and NSP if the batch has pairs: the summed loss, the right answers and all answers."""
    masked, nsp_logits = _read(model, batch)
    chunks = zip(masked.split(SCORED_ROWS), batch.token_labels.split(SCORED_ROWS), strict=True)
    found = [torch.stack([_tally(masked_lm_logits(model, rows), labels) for rows, labels in chunks]).sum(0)]
    if nsp_logits is not None:
        found.append(_tally(nsp_logits, batch.targets))
    return torch.stack(found)


@dataclass
class StreamBatches:
    """A stream of examples, as batches."""

    stream: ExampleStream

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.stream.lengths(numbers)

    def batch(self, numbers: np.ndarray) -> Batch:
        return to_batch(self.stream.take(numbers))


@dataclass
class Scoring(StreamBatches):
    """The first `count` examples of a stream, to evaluate on."""

    count: int
    outputs = staticmethod(tallies)

    def metrics(self, outputs: Sequence[tuple[np.ndarray, Tensor]]) -> dict[str, float]:
        totals = torch.stack([tally for _, tally in outputs]).double().sum(0).tolist()
        metrics: dict[str, float] = {}
        for name, (loss, right, answers) in zip(("mlm", "nsp"), totals, strict=False):
            metrics |= {f"{name}_loss": loss / max(answers, 1), f"{name}_accuracy": right / max(answers, 1)}
        return metrics


@dataclass
class Training(StreamBatches):
    loss_names: tuple[str, ...]
    loss_sums = staticmethod(loss_sums)

    def step_numbers(self, step: int, batch_size: int) -> np.ndarray:
        return np.arange((step - 1) * batch_size, step * batch_size)
