"""The encoder's hidden states as features."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbert.data.examples import Examples, text_examples
from fastbert.data.inputs import Splitter
from fastbert.model.batch import Batch
from fastbert.model.bert import embed, layer_outputs
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts, read_texts
from fastbert.tasks.task import Objective


class Embed(Objective):
    """`depths` count layers from 1, and 0 is the embeddings. `prompt` goes before each text."""

    head = None
    read = staticmethod(read_texts)

    def __init__(self, config: Any, splitter: Splitter, pooling: str, depths: list[int], prompt: str = "") -> None:
        super().__init__(config, splitter)
        self.pooling, self.depths, self.prompt, self.pooled = pooling, depths, prompt, pooling != "tokens"

    def examples(self, records: Sequence[Texts], source: TaskSource) -> Examples:
        if self.prompt:
            records = [record._replace(texts=[self.prompt + record.texts[0], *record.texts[1:]]) for record in records]
        examples = text_examples(records, source, self.splitter)
        if self.pooling != "cls":
            examples.is_read = None
        return examples

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        embedded = embed(model, batch.tokens)
        states = chain([embedded], layer_outputs(model, embedded, batch.tokens.sequences, batch.rows))
        needed = enumerate(islice(states, max(self.depths) + 1))
        pooled = {depth: self._pool(hidden.float(), batch, depth) for depth, hidden in needed if depth in self.depths}
        return torch.cat([pooled[depth] for depth in self.depths], 1)

    def _pool(self, hidden: Tensor, batch: Batch, depth: int) -> Tensor:
        if self.pooling in ("mean", "max"):
            return torch.segment_reduce(hidden, self.pooling, offsets=batch.cu_seqlens, unsafe=True)
        # The last layer computes only the rows that are read.
        return hidden[batch.read_rows] if self.pooling == "cls" and depth < self.config.num_hidden_layers else hidden

    def tokens(self, examples: Examples) -> Iterator[list[str | None]]:
        for ids in np.split(examples.inputs.ids, examples.inputs.cu_seqlens[1:-1]):
            yield [self.splitter.backend.id_to_token(number) for number in ids.tolist()]
