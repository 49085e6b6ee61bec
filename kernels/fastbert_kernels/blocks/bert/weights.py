"""The named weights of BERT's layer."""

from typing import Any, NamedTuple

from torch import Tensor

from fastbert_kernels.blocks.block import LayerShape


class BlockWeights(NamedTuple):
    """Both sublayers are a linear map in, a function, a linear map out, and a norm. Shapes are nn.Linear's.

    For attention, the map in is Q, K and V one above the other.
    """

    in_weight: Tensor
    in_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor


def shapes(width: int, projected: int, inner: int) -> Any:
    """The map in gives `projected` values a row, and the map out takes `inner`."""
    return BlockWeights._make([(projected, width), (projected,), (width, inner), (width,), (width,), (width,)])


def attention_shapes(shape: LayerShape) -> Any:
    return shapes(shape.width, 3 * shape.width, shape.width)


def feed_forward_shapes(shape: LayerShape) -> Any:
    return shapes(shape.width, shape.inner, shape.inner)
