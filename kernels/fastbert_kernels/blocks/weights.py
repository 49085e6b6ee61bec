"""The parameters of half an encoder layer, and a way to have their gradients written where they are wanted."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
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


class GradientSink(NamedTuple):
    """Takes the gradients of weights that autograd does not track."""

    tensors: list[Tensor]
    """One for each weight. They may be in fp32 while the weights are in 16 bits."""
    accumulate: bool
    """Whether a backward adds to them, or overwrites them."""
    on_written: Callable[[], None]

    def track(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The weights, for operators that leave their gradients to autograd."""
        if not torch.is_grad_enabled():
            return weights
        # A new leaf each time: an old one's node would tie a CUDA graph to the stream that it was made on.
        return _Tracked.apply(weights[0].new_empty(0).requires_grad_(), self, weights)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, sink: GradientSink, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.sink = sink
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        (torch._foreach_add_ if ctx.sink.accumulate else torch._foreach_copy_)(ctx.sink.tensors, grads)
        ctx.sink.on_written()
        return None, None, None
