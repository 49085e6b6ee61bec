"""BERT's layer as a block: attention and a feed-forward network with exact GELU, each followed by its norm."""

from typing import Any

from fastbert_kernels.blocks.bert import fused, reference
from fastbert_kernels.blocks.bert.weights import BlockWeights, attention_shapes, feed_forward_shapes
from fastbert_kernels.blocks.block import Block, LayerShape, Sublayer

# The bias of the map out is added by the norm's kernel, in fp32.
OPERANDS = ("in_weight", "in_bias", "out_weight")

ATTENTION = Sublayer(
    name="bert attention",
    weights=BlockWeights,
    operands=OPERANDS,
    shapes=attention_shapes,
    reference=reference.attention,
    saved=fused.AttentionSaved,
    forward=fused.attention_forward,
    backward=fused.attention_backward,
    output_again=fused.output_again,
)
FEED_FORWARD = Sublayer(
    name="bert feed-forward",
    weights=BlockWeights,
    operands=OPERANDS,
    shapes=feed_forward_shapes,
    reference=reference.feed_forward,
    saved=fused.FeedForwardSaved,
    forward=fused.feed_forward_forward,
    backward=fused.feed_forward_backward,
    output_again=fused.output_again,
)


def _saved_bytes(shape: LayerShape, itemsize: int, length: int, recompute: bool) -> float:
    # Both inputs, Q, K, V, attention's output and both normalized rows; GELU's input and its output.
    values = 8 * shape.width + 2 * shape.inner - recompute * (shape.width + shape.inner)
    return values * itemsize + shape.heads * (length + 127) // 8


def _reference_saved_bytes(shape: LayerShape, itemsize: int, padding: float) -> float:
    return ((6 + 5 * padding) * shape.width + 2 * shape.inner) * itemsize + 2 * shape.width


def _flops(shape: LayerShape, length: Any) -> Any:
    return 2 * shape.width * (4 * shape.width + 2 * shape.inner + 2 * length)


BERT = Block((ATTENTION, FEED_FORWARD), ("attention", "gelu"), _saved_bytes, _reference_saved_bytes, _flops)
