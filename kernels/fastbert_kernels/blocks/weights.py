"""The parameters of half an encoder layer."""

from typing import NamedTuple

from torch import Tensor


class BlockWeights(NamedTuple):
    """Both halves are a linear map in, a function, a linear map out, and a norm. Shapes are nn.Linear's."""

    in_weight: Tensor
    in_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor

    def check(self, x: Tensor, inner: int) -> None:
        width = x.shape[-1]
        expected = [(self.in_bias.numel(), width), (self.in_weight.shape[0],), (width, inner), *[(width,)] * 3]
        for name, weight, shape in zip(self._fields, self, expected, strict=True):
            if x.ndim != 2 or weight.shape != shape:
                raise ValueError(f"{name} {list(weight.shape)} does not fit rows {list(x.shape)}")
