"""What a pre-trained model can answer: the tokens behind [MASK], and whether one text follows another."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BertForPreTraining

from fastbert.data.labelled.texts import Texts, read_texts
from fastbert.data.read.source import DataSource
from fastbert.model.batch import Batch
from fastbert.model.encoder import encode
from fastbert.model.heads import pool
from fastbert.tasks.finetuning.examples import Examples
from fastbert.tasks.pretraining import SCORED_ROWS

CANDIDATES = 5


class Fill(Examples):
    """An output row is [CLS] or a mask: the chance of "is next", then the best tokens' chances, then their ids."""

    model_class = BertForPreTraining

    @staticmethod
    def read(source: DataSource) -> Iterable[Texts]:
        return read_texts(source)

    def prepare(self) -> None:
        tokenizer = self.splitter.tokenizer
        texts = [[text.split(tokenizer.mask_token) for text in record.texts] for record in self.records]
        ids = self.splitter.ids(part for row in texts for parts in row for part in parts)

        def joined(parts: list[str]) -> list[int]:
            return [token for _ in parts for token in (tokenizer.mask_token_id, *next(ids))][1:]

        rows = zip(self.records, texts, strict=True)
        self.inputs = self.splitter.inputs(self.fitted(record.place, list(map(joined, row))) for record, row in rows)
        self.is_read = np.isin(self.inputs.ids, [tokenizer.cls_token_id, tokenizer.mask_token_id])

    def output_counts(self) -> np.ndarray:
        return np.add.reduceat(self.is_read, self.inputs.starts[:-1], dtype=np.int64)

    def batch(self, numbers: np.ndarray) -> Batch:
        return self.inputs.pack(numbers, np.flatnonzero(self.is_read[self.inputs.places(numbers)]), 0)

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        hidden, tokens = encode(model.bert, batch.tokens, batch.rows), len(self.splitter.tokenizer)
        follows = hidden.new_full((len(hidden), 1), torch.nan, dtype=torch.float32)
        if model.cls.seq_relationship is not None:
            follows = model.cls.seq_relationship(pool(model.bert, hidden)).float().softmax(1)[:, :1]
        chances = (model.cls.predictions(rows).float().softmax(1)[:, :tokens] for rows in hidden.split(SCORED_ROWS))
        return torch.cat([follows, torch.cat([torch.cat(rows.topk(CANDIDATES), 1) for rows in chances])], 1)

    def answers(self, logits: Tensor) -> Iterator[dict[str, Any]]:
        for record, rows in zip(self.records, logits.split(self.output_counts().tolist()), strict=True):
            answer: dict[str, Any] = {"masks": [self._candidates(row) for row in rows[1:, 1:].tolist()]}
            if len(record.texts) == 2:
                answer["is_next"] = None if rows[0, 0].isnan() else rows[0, 0].item()
                if answer["is_next"] is None:
                    self.source.note("pairs not scored, as the model has no head for next sentences", record.place)
            elif not answer["masks"]:
                self.source.note(f"texts with no {self.splitter.tokenizer.mask_token} to fill in", record.place)
            yield answer

    def _candidates(self, row: list[float]) -> list[dict[str, Any]]:
        tokens = (self.splitter.backend.id_to_token(int(number)) for number in row[CANDIDATES:])
        return [{"token": token, "score": score} for token, score in zip(tokens, row, strict=False)]
