"""What a job asks of the kernels, which is all that checking and tuning need to know of it."""

from typing import Any, NamedTuple

import torch

from fastbert.model.families import FAMILIES, Family
from fastbert_kernels import Sequences, tuning
from fastbert_kernels.blocks.bert.block import BERT
from fastbert_kernels.blocks.block import Block, LayerShape
from fastbert_kernels.varlen_attention import flash
from fastbert_kernels.varlen_attention.launch import MOST_KEYS

BASE = LayerShape(768, 12, 3072)
# Estimates: a token's training in one layer of BERT-base on an H100, with its share of the step's other work, and
# the speed of a multiprocessor's tensor cores beside an H100's, by the makers' figures.
BASE_TOKEN_SECONDS = 1e-7
SPEEDS, CONSUMER_SPEED = {80: 0.4, 90: 1.0, 100: 2.0, 103: 2.0}, 0.17


class Work(NamedTuple):
    """The defaults are BERT-base's pre-training."""

    device: torch.device
    dtype: torch.dtype
    """Of the matmuls."""
    block: Block = BERT
    shape: LayerShape = BASE
    embedding: int = 768
    vocabulary: int = 30_522
    dropout_p: float = 0.1
    attention_dropout_p: float = 0.1
    tokens: int = 32_768
    sequences: int = 64
    longest: int = 512
    """Of one pass."""
    training: bool = True
    autocast: bool = False
    """Whether the weights and the residual stream are in fp32."""
    masked_lm: bool = True
    optimizers: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, config: Any, device: torch.device, dtype: torch.dtype, family: Family | None = None, **job: Any
    ) -> "Work":
        family = family or FAMILIES[config.model_type]
        sizes = family.layer_shape(config), getattr(config, "embedding_size", config.hidden_size), config.vocab_size
        rates = getattr(config, family.dropouts[0]), getattr(config, family.dropouts[1])
        return cls(device, dtype, family.block, *sizes, *rates, **job)

    def for_pass(self, tokens: int, sequences: Sequences) -> "Work":
        return self._replace(tokens=tokens, sequences=sequences.count, longest=sequences.max_seqlen)

    def problems(self) -> list[tuning.Problem]:
        """Those for which there are candidates, as the launchers will look them up."""
        width, heads, inner = self.shape
        sizes = {"gelu": ((width, inner), self.tokens)}
        if not flash.chosen():
            sizes["attention"] = (width // heads, self.longest > MOST_KEYS), self.sequences * heads
        return [
            tuning.Problem(f"{op} {way}", self.dtype, shape, work.bit_length())
            for op, (shape, work) in sizes.items()
            for way in ("forward", "backward")
            if op in self.block.ops and (self.training or way == "forward")
        ]

    def token_seconds(self) -> float:
        """An estimate for a layer. In BERT-base three fifths go on matmuls, and the rest grows only with the width."""
        card, matmuls = tuning.card(self.device), self.block.flops(self.shape, 0) / BERT.flops(BASE, 0)
        speed = SPEEDS.get(card.capability, CONSUMER_SPEED) * card.multiprocessors / 132
        seconds = BASE_TOKEN_SECONDS * (0.6 * matmuls + 0.4 * self.shape.width / BASE.width) / speed
        return seconds * (8 if self.dtype.itemsize == 4 else 1)
