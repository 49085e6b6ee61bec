"""Small models and examples for tests, and the same examples as transformers takes them."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import BertConfig, BertForPreTraining

from fastbert.data.sampling.stream import MaskedExamples
from fastbert.tasks.pretraining import to_batch

VOCABULARY = 101


def small_model(dropout=0.0, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 52, "max_position_embeddings": 64}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = BertForPreTraining(
        BertConfig(**{"num_hidden_layers": 2, "num_attention_heads": 2} | sizes | rates | options)
    )
    # Fresh biases are zero and fresh norms are one, which would hide a fault in either.
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    return model


@dataclass
class RandomSource:
    """Each example follows from its number. Label counts are very uneven, and some examples have none."""

    longest: int = 30
    vocabulary: int = VOCABULARY

    def _example(self, number):
        draw = np.random.default_rng(number)
        length = draw.integers(4, self.longest + 1)
        ids, types = draw.integers(1, self.vocabulary, length), np.arange(length) > length // 2
        labels = np.where(draw.random(length) < (0.9, 0.0, 0.15)[number % 3], draw.permutation(ids), -100)
        return ids, types.astype(np.int64), labels

    def lengths(self, numbers):
        return np.array([len(self._example(number)[0]) for number in numbers])

    def examples(self, numbers):
        ids, types, labels = map(np.concatenate, zip(*map(self._example, numbers), strict=True))
        (rows,) = (labels >= 0).nonzero()
        fields = {"input_ids": ids, "token_type_ids": types, "lengths": self.lengths(numbers), "label_rows": rows}
        return MaskedExamples(**fields, labels=labels[rows], next_sentence_label=np.asarray(numbers) % 2)

    def batch(self, numbers):
        return to_batch(self.examples(numbers))


def padded(examples, device="cpu"):
    labels = np.full(len(examples.input_ids), -100)
    labels[examples.label_rows] = examples.labels

    def pad(values, fill=0):
        rows = torch.as_tensor(values).split(examples.lengths.tolist())
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill).to(device)

    return {
        "input_ids": pad(examples.input_ids),
        "token_type_ids": pad(examples.token_type_ids),
        "attention_mask": pad(np.ones_like(labels)),
        "labels": pad(labels, -100),
        "next_sentence_label": torch.as_tensor(examples.next_sentence_label, device=device),
    }
