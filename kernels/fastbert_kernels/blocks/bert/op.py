"""BERT's layer and its two sublayers, for models of your own. All take packed rows, [tokens, width]."""

from torch import Tensor, nn

from fastbert_kernels.blocks.bert.block import ATTENTION, BERT, FEED_FORWARD
from fastbert_kernels.blocks.bert.weights import BlockWeights, shapes
from fastbert_kernels.blocks.block import Settings
from fastbert_kernels.blocks.fused_layer import Hidden, Layer, run_layer
from fastbert_kernels.sequences import AttentionLayout, Sequences, sequences_from

_ATTENTION_ALONE, _FEED_FORWARD_ALONE = (BERT._replace(sublayers=(alone,)) for alone in (ATTENTION, FEED_FORWARD))


def _check(weights: BlockWeights, x: Tensor, inner: int) -> None:
    expected = shapes(x.shape[-1], weights.in_bias.numel(), inner)
    for name, weight, shape in zip(BlockWeights._fields, weights, expected, strict=True):
        if x.ndim != 2 or weight.shape != shape:
            raise ValueError(f"{name} {list(weight.shape)} does not fit rows {list(x.shape)}")


def attention_block(
    x: Tensor,
    weights: BlockWeights,
    sequences: Sequences,
    heads: int,
    *,
    context: tuple[Tensor, Sequences] | None = None,
    attention_dropout_p: float = 0.0,
    dropout_p: float = 0.0,
    eps: float = 1e-12,
) -> Tensor:
    """norm(dropout(out(attention(in(x)))) + x), where `in` holds Q, K and V one above the other.

    Keys and values come from `context` if it is given, so x can be only the rows whose output is wanted.
    """
    tokens, keys = context or (None, sequences)
    head_size = weights.in_weight.shape[0] // (3 * heads)
    _check(weights, x, heads * head_size)
    sequences.check(x)
    if tokens is not None:
        keys.check(tokens)
        if keys.count != sequences.count:
            raise ValueError(f"x has {sequences.count} sequences and its context has {keys.count}")
    layer = Layer(_ATTENTION_ALONE, [weights], [Settings(dropout_p, eps, head_size, attention_dropout_p)])
    return run_layer(layer, Hidden(x), AttentionLayout(sequences, keys), context=tokens).x


def feed_forward_block(x: Tensor, weights: BlockWeights, *, dropout_p: float = 0.0, eps: float = 1e-12) -> Tensor:
    """norm(dropout(out(gelu(in(x)))) + x)."""
    _check(weights, x, weights.in_weight.shape[0])
    unused = Sequences(x.new_empty(0), 0)
    layer = Layer(_FEED_FORWARD_ALONE, [weights], [Settings(dropout_p, eps)])
    return run_layer(layer, Hidden(x), AttentionLayout(unused, unused)).x


class _Parameters(nn.Module):
    """Those of BlockWeights, as nn.Linear and nn.LayerNorm start them.

    They have no modules of their own, which could be hooked or wrapped and would never be called.
    """

    def __init__(self, width: int, projected: int, inner: int) -> None:
        super().__init__()
        parts = nn.ModuleList([nn.Linear(width, projected), nn.Linear(inner, width), nn.LayerNorm(width)])
        for name, parameter in zip(BlockWeights._fields, parts.parameters(), strict=True):
            self.register_parameter(name, parameter)

    def weights(self) -> BlockWeights:
        return BlockWeights(*(getattr(self, name) for name in BlockWeights._fields))


class EncoderLayer(nn.Module):
    """BERT's layer, as fastbert's own training runs it."""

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
        inner = feed_forward_width or 4 * width
        self.attention, self.feed_forward = _Parameters(width, 3 * width, width), _Parameters(width, inner, inner)

    def forward(self, x: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
        rate, attention_rate = (self.dropout_p, self.attention_dropout_p) if self.training else (0.0, 0.0)
        weights = [self.attention.weights(), self.feed_forward.weights()]
        _check(weights[0], x, weights[0].out_weight.shape[1])
        sequences = sequences_from(cu_seqlens, max_seqlen, x)
        settings = [Settings(rate, self.eps, x.shape[1] // self.heads, attention_rate), Settings(rate, self.eps)]
        return run_layer(Layer(BERT, weights, settings), Hidden(x), AttentionLayout(sequences, sequences)).x
