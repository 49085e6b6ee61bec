"""`fastbert sample`: examples as the model receives them."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from fastbert.data.settings import ExampleSettings, Split
from fastbert.errors import require
from fastbert.files import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from fastbert.data.sampling.stream import MaskedExamples

NO_LABEL = -100
ROWS_AT_ONCE = 256


@dataclass(kw_only=True)
class Settings(ExampleSettings):
    """Show pre-training examples as the model receives them."""

    data: list[str] = field(metadata={"help": "One or more prepared corpora."})
    count: int = 5
    """How many examples to show."""
    split: Split = "train"
    """The part of the corpus to draw on."""
    json: bool = False
    """Print one JSON object a line."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.count > 0, f"--count must be at least 1, not {self.count}")


def run(settings: Settings) -> None:
    import numpy as np

    from fastbert.data.corpus.stored import Corpus
    from fastbert.data.sampling.stream import ExampleStream

    corpora = [Corpus.open(user_path(path)) for path in settings.data]
    stream = ExampleStream(corpora, settings.split, settings)
    # A reader such as `head` may have had enough.
    with contextlib.suppress(BrokenPipeError):
        for first in range(0, settings.count, ROWS_AT_ONCE):
            for row in unpack(stream.take(np.arange(first, min(first + ROWS_AT_ONCE, settings.count)))):
                print(json.dumps(row) if settings.json else describe(row, corpora[0].tokenizer), flush=True)


def unpack(examples: "MaskedExamples") -> Iterator[dict[str, Any]]:
    labels = [NO_LABEL] * len(examples.input_ids)
    for position, label in zip(examples.label_rows.tolist(), examples.labels.tolist(), strict=True):
        labels[position] = label
    for number, (start, end) in enumerate(pairwise([0, *examples.lengths.cumsum().tolist()])):
        row: dict[str, Any] = {
            "input_ids": examples.input_ids[start:end].tolist(),
            "token_type_ids": examples.token_type_ids[start:end].tolist(),
            "labels": labels[start:end],
        }
        if examples.next_sentence_label is not None:
            row["next_sentence_label"] = int(examples.next_sentence_label[number])
        yield row


def describe(row: dict[str, Any], tokenizer: "PreTrainedTokenizerBase") -> str:
    """A token to predict is followed by its answer in braces."""
    name = tokenizer.convert_ids_to_tokens
    tokens = [
        f"{name(shown)}" if label == NO_LABEL else f"{name(shown)}{{{name(label)}}}"
        for shown, label in zip(row["input_ids"], row["labels"], strict=True)
    ]
    pairing = {None: "", 0: ", B follows A", 1: ", B is from another document"}[row.get("next_sentence_label")]
    return f"{len(tokens)} tokens{pairing}\n{' '.join(tokens)}\n"
