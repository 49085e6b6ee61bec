"""What a pre-trained model can answer: the tokens behind [MASK], and whether one text follows another."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbert.data.examples import Examples, text_examples
from fastbert.model.batch import Batch
from fastbert.model.bert import encode, masked_lm_logits, next_sentence_logits
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.texts import Texts, read_texts
from fastbert.tasks.pretraining import SCORED_ROWS
from fastbert.tasks.task import Objective

CANDIDATES = 5


class Fill(Objective):
    """A first token's or a mask's output is the chance of "is next", the best tokens' chances, and their ids."""

    head = "PreTraining"
    read = staticmethod(read_texts)
    nsp = False
    """Whether the model has a trained head for next sentences."""

    def examples(self, records: Sequence[Texts], source: TaskSource) -> Examples:
        examples = text_examples(records, source, self.splitter)
        examples.is_read |= examples.inputs.ids == self.splitter.tokenizer.mask_token_id
        return examples

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        hidden, tokens = encode(model.base_model, batch.tokens, batch.rows), len(self.splitter.tokenizer)
        follows = (
            next_sentence_logits(model, hidden).float().softmax(1) if self.nsp else hidden.new_zeros(len(hidden), 1)
        )
        chances = (masked_lm_logits(model, rows).float().softmax(1)[:, :tokens] for rows in hidden.split(SCORED_ROWS))
        return torch.cat([follows[:, :1], torch.cat([torch.cat(rows.topk(CANDIDATES), 1) for rows in chances])], 1)

    def answers(self, examples: Examples, outputs: Tensor) -> Iterator[dict[str, Any]]:
        for record, rows in zip(examples.records, outputs.split(examples.read_counts.tolist()), strict=True):
            answer: dict[str, Any] = {"masks": [self._candidates(row) for row in rows[1:, 1:].tolist()]}
            if len(record.texts) == 2:
                answer["is_next"] = rows[0, 0].item() if self.nsp else None
                if not self.nsp:
                    examples.source.note("pairs not scored, as the model has no head for next sentences", record.where)
            elif not answer["masks"]:
                examples.source.note(f"texts with no {self.splitter.tokenizer.mask_token} to fill in", record.where)
            yield answer

    def _candidates(self, row: list[float]) -> list[dict[str, Any]]:
        # Decoded, since a byte-level token spells a space as Ġ.
        tokens = (self.splitter.backend.decode([int(number)], False).strip() for number in row[CANDIDATES:])
        return [{"token": token, "score": score} for token, score in zip(tokens, row, strict=False)]
