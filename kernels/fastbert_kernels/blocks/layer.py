"""A whole encoder layer, for models that are not transformers' BERT."""

from torch import Tensor, nn

from fastbert_kernels.blocks.op import attention_block, feed_forward_block
from fastbert_kernels.blocks.weights import BlockWeights
from fastbert_kernels.sequences import Sequences


class _Half(nn.Module):
    """The parameters of BlockWeights, as nn.Linear and nn.LayerNorm start them.

    They have no modules of their own, which could be hooked or wrapped and would never be called.
    """

    def __init__(self, width: int, wide: int, inner: int) -> None:
        super().__init__()
        parts = nn.ModuleList([nn.Linear(width, wide), nn.Linear(inner, width), nn.LayerNorm(width)])
        for name, parameter in zip(BlockWeights._fields, parts.parameters(), strict=True):
            self.register_parameter(name, parameter)

    def weights(self) -> BlockWeights:
        return BlockWeights(*(getattr(self, name) for name in BlockWeights._fields))


class EncoderLayer(nn.Module):
    """BERT's layer, post-norm with exact GELU, over packed rows [tokens, width]."""

    def __init__(
        self,
        width: int,
        heads: int,
        feed_forward_width: int | None = None,
        *,
        dropout_p: float = 0.1,
        attention_dropout_p: float = 0.1,
        eps: float = 1e-12,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} cannot be split into {heads} heads")
        self.heads, self.dropout_p, self.attention_dropout_p, self.eps = heads, dropout_p, attention_dropout_p, eps
        wide = feed_forward_width or 4 * width
        self.attention, self.feed_forward = _Half(width, 3 * width, width), _Half(width, wide, wide)

    def forward(self, x: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
        rate, attention_rate = (self.dropout_p, self.attention_dropout_p) if self.training else (0.0, 0.0)
        sequences = Sequences(cu_seqlens, int(max_seqlen) if isinstance(max_seqlen, Tensor) else max_seqlen)
        x = attention_block(
            x,
            self.attention.weights(),
            sequences,
            self.heads,
            attention_dropout_p=attention_rate,
            dropout_p=rate,
            eps=self.eps,
        )
        return feed_forward_block(x, self.feed_forward.weights(), dropout_p=rate, eps=self.eps)
