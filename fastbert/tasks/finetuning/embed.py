"""The encoder's hidden states as features."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BertModel

from fastbert.data.labelled.texts import Texts, read_texts
from fastbert.data.read.source import DataSource
from fastbert.model.batch import Batch
from fastbert.model.embeddings import embed
from fastbert.model.encoder import layer_outputs
from fastbert.tasks.finetuning.examples import Examples, Setup


class Embed(Examples):
    """`depths` count layers from 1, and 0 is the embeddings."""

    model_class = BertModel

    def __init__(
        self, records: Sequence[Texts], source: DataSource, setup: Setup, pooling: str, depths: list[int]
    ) -> None:
        self.pooling, self.depths = pooling, depths
        super().__init__(records, source, setup)

    @staticmethod
    def read(source: DataSource) -> Iterable[Texts]:
        return read_texts(source)

    def prepare(self) -> None:
        self.inputs = self.whole_texts()

    def output_counts(self) -> np.ndarray:
        return self.inputs.lengths if self.pooling == "tokens" else super().output_counts()

    def batch(self, numbers: np.ndarray) -> Batch:
        return self.inputs.pack(numbers, self.inputs.first_rows(numbers) if self.pooling == "cls" else None, 0)

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        embedded = embed(model, batch.tokens)
        states = chain([embedded], layer_outputs(model, embedded, batch.tokens.sequences, batch.rows))
        needed = enumerate(islice(states, max(self.depths) + 1))
        pooled = {depth: self._pool(hidden.float(), batch, depth) for depth, hidden in needed if depth in self.depths}
        return torch.cat([pooled[depth] for depth in self.depths], 1)

    def _pool(self, hidden: Tensor, batch: Batch, depth: int) -> Tensor:
        if self.pooling == "mean":
            return torch.segment_reduce(hidden, "mean", offsets=batch.cu_seqlens, unsafe=True)
        # The last layer computes only the rows that are read.
        return hidden[batch.read_rows] if self.pooling == "cls" and depth < self.config.num_hidden_layers else hidden

    def tokens(self) -> Iterator[list[str | None]]:
        for ids in np.split(self.inputs.ids, self.inputs.starts[1:-1]):
            yield [self.splitter.backend.id_to_token(number) for number in ids.tolist()]
