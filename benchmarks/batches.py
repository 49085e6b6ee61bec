"""A workload's weights and examples. Both follow from its name alone, so every system gets the same."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BertConfig, BertForPreTraining, BertForSequenceClassification, BertModel

from benchmarks.floors import Shape
from benchmarks.workloads import MRPC_DEVIATION, MRPC_MEAN, Workload
from fastbert.data.ragged import cumulative, ranges
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.model.batch import IGNORED
from fastbert.model.loading import sized_config

MASK_RATE = 0.15
# Ids of bert-base-uncased.
CLS, SEP, MASK, FIRST_WORD = 101, 102, 103, 999


def new_config(workload: Workload) -> BertConfig:
    narrow = workload.size == "narrow"
    config = sized_config("tiny" if narrow else workload.size, max_position_embeddings=max(512, workload.longest))
    if narrow:
        config.num_hidden_layers = sized_config("base").num_hidden_layers
    return config


def new_model(workload: Workload) -> Any:
    torch.manual_seed(0)
    heads = {"pretrain": BertForPreTraining, "dropin": BertForPreTraining, "finetune": BertForSequenceClassification}
    return heads.get(workload.job, BertModel)(new_config(workload))


def draw_lengths(workload: Workload, random: np.random.Generator) -> np.ndarray:
    if workload.job == "finetune":
        lengths = random.normal(MRPC_MEAN, MRPC_DEVIATION, workload.sequences)
        return lengths.round().clip(workload.shortest, workload.longest).astype(np.int64)
    return random.integers(workload.shortest, workload.longest + 1, workload.sequences)


def draw_examples(workload: Workload, number: int) -> MaskedExamples:
    """Random pairs. In fine-tuning `next_sentence_label` is the class. Inference has single texts, and no labels."""
    random = np.random.default_rng(number)
    lengths = draw_lengths(workload, random)
    starts, positions = cumulative(lengths)[:-1], ranges(lengths * 0, lengths)
    ids = random.integers(FIRST_WORD, new_config(workload).vocab_size, len(positions))
    ids[starts], ids[starts + lengths - 1] = CLS, SEP
    counts = np.rint(lengths * MASK_RATE).astype(np.int64) * (workload.job in ("pretrain", "dropin"))
    chosen = [random.choice(length - 1, count, replace=False) for length, count in zip(lengths, counts, strict=True)]
    rows = np.sort(np.concatenate(chosen) + starts.repeat(counts) + 1)
    labels, ids[rows] = ids[rows], MASK
    segments = (positions >= lengths.repeat(lengths) // 2).astype(np.int64) * workload.trains
    classes = random.integers(0, 2, len(lengths)) if workload.trains else None
    return MaskedExamples(ids, segments, lengths, rows, labels, classes)


def take(examples: MaskedExamples, numbers: np.ndarray) -> MaskedExamples:
    rows = ranges(cumulative(examples.lengths)[numbers], examples.lengths[numbers])
    labels, classes = _all_labels(examples)[rows], examples.next_sentence_label
    masked = np.flatnonzero(labels != IGNORED)
    ids, segments, lengths = examples.input_ids[rows], examples.token_type_ids[rows], examples.lengths[numbers]
    return MaskedExamples(ids, segments, lengths, masked, labels[masked], None if classes is None else classes[numbers])


def _all_labels(examples: MaskedExamples) -> np.ndarray:
    labels = np.full_like(examples.input_ids, IGNORED)
    labels[examples.label_rows] = examples.labels
    return labels


def padded(examples: MaskedExamples, length: int = 0) -> dict[str, Tensor]:
    """As transformers takes them, padded to the longest row or to `length`."""
    real = np.arange(max(length, examples.lengths.max())) < examples.lengths[:, None]

    def pad(values: np.ndarray, filler: int = 0) -> np.ndarray:
        table = np.full(real.shape, filler, dtype=np.int64)
        table[real] = values
        return table

    arrays: dict[str, Any] = {"input_ids": pad(examples.input_ids), "token_type_ids": pad(examples.token_type_ids)}
    # Any mask, even one of all ones, keeps a compiled model from PyTorch's fastest attention. At inference,
    # though, users hand on what the tokenizer gave them.
    if not real.all() or examples.next_sentence_label is None:
        arrays["attention_mask"] = real.astype(np.int64)
    if len(examples.labels):
        arrays |= {"labels": pad(_all_labels(examples), IGNORED), "next_sentence_label": examples.next_sentence_label}
    elif examples.next_sentence_label is not None:
        arrays["labels"] = examples.next_sentence_label
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def shape_of(workload: Workload, itemsize: int) -> Shape:
    config, examples = new_config(workload), draw_examples(workload, 0)
    sizes = (config.hidden_size, config.num_attention_heads, config.num_hidden_layers, config.vocab_size)
    return Shape(examples.lengths, len(examples.labels), *sizes, itemsize)
