"""Has backward write weights' gradients straight into a trainer's buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels.launch import copy_each


class GradientSink:
    """Takes the gradients of weights that autograd does not track, however often a pass uses them."""

    def __init__(self, tensors: list[Tensor], accumulate: bool, on_written: Callable[[], None]) -> None:
        self.tensors = tensors
        """One for each weight. They may be in fp32 while the weights are in 16 bits."""
        self.accumulate = accumulate
        """Whether a pass adds to what they held before it."""
        self.on_written = on_written
        self.begin_pass()

    def begin_pass(self) -> None:
        self.used, self.adds = False, self.accumulate

    def use(self) -> bool:
        """For a forward to call. The answer is whether it is the pass's first use, whose backward comes last."""
        first, self.used = not self.used, True
        return first

    def written(self, first_use: bool) -> None:
        """For that use's backward to call, once it has added to `tensors` or, unless `adds`, overwritten them."""
        self.adds = True
        if first_use:
            self.on_written()

    def track(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The weights, for operators that leave their gradients to autograd."""
        if not torch.is_grad_enabled():
            return weights
        # A new leaf each time: an old one's node would tie a CUDA graph to the stream that it was made on.
        return _Tracked.apply(weights[0].new_empty(0).requires_grad_(), self, weights)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, sink: GradientSink, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.sink, ctx.first_use = sink, sink.use()
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        copy_each(ctx.sink.tensors, grads, add=ctx.sink.adds)
        ctx.sink.written(ctx.first_use)
        return None, None, None
