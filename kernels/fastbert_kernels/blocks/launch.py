"""The two halves of an encoder layer as straight runs of launches.

Writing backward by hand lets each bias gradient come from a kernel that already holds the data, and lets
the matmul that gives x's gradient add the residual's. `x_low` is x in the matmuls' type: x itself, but for
autocast, where the residual stream stays in fp32.

The positional parameters are those of the registered operators, which take nothing but tensors and numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastbert_kernels.layer_norm import launch as layer_norm
from fastbert_kernels.linear.launch import Save, gelu_linear_backward, linear_gelu
from fastbert_kernels.sequences import Sequences
from fastbert_kernels.sums import Unfinished, add_product, finish_sums
from fastbert_kernels.varlen_attention.launch import Attention


class WeightGradients:
    """Where a backward puts the gradients of a half-layer's BlockWeights. A matrix that is None gets none.

    The vectors' gradients wait in `unfinished` as partial sums, so that one launch can finish a whole layer's.
    """

    def __init__(self, tensors: Sequence[Any], accumulate: bool, unfinished: list[Unfinished]) -> None:
        self.in_weight, self.in_bias, self.out_weight, self.out_bias, self.norm_weight, self.norm_bias = tensors
        self.tensors, self.overwrite, self.unfinished = tensors, not accumulate, unfinished

    @classmethod
    def new(cls, in_weight: Tensor, out_weight: Tensor, norm_weight: Tensor) -> "WeightGradients":
        first = (torch.empty_like(in_weight), in_weight.new_empty(in_weight.shape[0]), torch.empty_like(out_weight))
        return cls([*first, *(torch.empty_like(norm_weight) for _ in range(3))], False, [])

    def finished(self) -> Sequence[Tensor]:
        finish_sums(self.unfinished)
        return self.tensors

    def of_matrix(self, target: Tensor | None, grad_out: Tensor, inputs: Tensor) -> None:
        if target is not None:
            add_product(target, grad_out.t(), inputs, self.overwrite)


def _norm_backward(
    grad: Tensor, like: Tensor, normalized: Tensor, inverse_std: Tensor, weight: Tensor, rate: float,
    seed: Tensor | None, into: WeightGradients,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of the residual and of the last matmul's output, in the type of `like`."""
    grad_out = torch.empty_like(like)
    grad_x, partials = layer_norm.backward_partials(grad, normalized, inverse_std, weight, rate, seed, grad_out)
    into.unfinished.append((partials, (into.norm_weight, into.norm_bias, into.out_bias)))
    return grad_x, grad_out


def feed_forward(
    x: Tensor, x_low: Tensor, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    norm_weight: Tensor, norm_bias: Tensor, eps: float, rate: float, seed: Tensor | None, training: bool,
    *, save: Save = "traced", narrow_out: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    gelu_saved, inner = linear_gelu(x_low, in_weight, in_bias, save if training else "nothing")
    norm = (norm_weight, norm_bias, eps, rate, seed, training)
    normed = layer_norm.forward(linear(inner, out_weight), out_bias, x, *norm, reuse_x=True, narrow_out=narrow_out)
    return [*normed, gelu_saved, None if save == "input" else inner]


def feed_forward_backward(
    grad: Tensor, x_low: Tensor, in_weight: Tensor, out_weight: Tensor, norm_weight: Tensor, rate: float,
    seed: Tensor | None, normalized: Tensor, inverse_std: Tensor, gelu_saved: Tensor, inner: Tensor,
    *, save: Save = "traced", into: WeightGradients | None = None,
) -> list[Any]:  # fmt: skip
    """x's gradient, and the weights' too unless they go `into` the caller's tensors."""
    grads = into or WeightGradients.new(in_weight, out_weight, norm_weight)
    grad_x, grad_out = _norm_backward(grad, x_low, normalized, inverse_std, norm_weight, rate, seed, grads)
    grad_pre, partials, recomputed = gelu_linear_backward(grad_out, out_weight, gelu_saved, save)
    grads.unfinished.append((partials, (grads.in_bias,)))
    grads.of_matrix(grads.out_weight, grad_out, inner if recomputed is None else recomputed)
    grads.of_matrix(grads.in_weight, grad_pre, x_low)
    add_product(grad_x, grad_pre, in_weight)
    return [grad_x] if into else [grad_x, *grads.finished()]


def attend(
    x: Tensor, x_low: Tensor, context: Tensor | None, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor,
    out_bias: Tensor, norm_weight: Tensor, norm_bias: Tensor, cu_queries: Tensor, max_queries: int, cu_keys: Tensor,
    max_keys: int, heads: int, attention_rate: float, eps: float, rate: float, seed: Tensor | None, training: bool,
    *, narrow_out: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    """One seed serves both dropouts, which use different Philox counters."""
    if context is None:
        projected, kv = linear(x_low, in_weight, in_bias), None
    else:
        width = out_weight.shape[1]
        projected = linear(x_low, in_weight[:width], in_bias[:width])
        kv = linear(context, in_weight[width:], in_bias[width:])
    queries, keys = Sequences(cu_queries, max_queries), Sequences(cu_keys, max_keys)
    inner, log_sums, keep = Attention(projected, kv, queries, keys, attention_rate, heads).forward(seed, training)
    norm = (norm_weight, norm_bias, eps, rate, seed, training)
    normed = layer_norm.forward(linear(inner, out_weight), out_bias, x, *norm, reuse_x=True, narrow_out=narrow_out)
    return [*normed, projected, kv, inner, log_sums, keep]


def attend_backward(
    grad: Tensor, x_low: Tensor, context: Tensor | None, in_weight: Tensor, out_weight: Tensor, norm_weight: Tensor,
    cu_queries: Tensor, max_queries: int, cu_keys: Tensor, max_keys: int, heads: int, attention_rate: float,
    rate: float, seed: Tensor | None, normalized: Tensor, inverse_std: Tensor, projected: Tensor, kv: Tensor | None,
    inner: Tensor, log_sums: Tensor, keep: Tensor | None, *, into: WeightGradients | None = None,
) -> list[Any]:  # fmt: skip
    """The gradients of x and the context, and the weights' too unless they go `into` the caller's tensors."""
    grads = into or WeightGradients.new(in_weight, out_weight, norm_weight)
    grad_x, grad_out = _norm_backward(grad, x_low, normalized, inverse_std, norm_weight, rate, seed, grads)
    grads.of_matrix(grads.out_weight, grad_out, inner)
    queries, keys = Sequences(cu_queries, max_queries), Sequences(cu_keys, max_keys)
    attention = Attention(projected, None if context is None else kv, queries, keys, attention_rate, heads)
    found: tuple[Any, ...] = attention.backward(torch.mm(grad_out, out_weight), inner, log_sums, keep, bias=True)
    grad_projected, grad_kv, partials = found
    grads.unfinished.append((partials, (grads.in_bias,)))

    grad_context, target = None, grads.in_weight
    if context is not None:
        width = out_weight.shape[1]
        grad_context, in_weight = torch.mm(grad_kv, in_weight[width:]), in_weight[:width]
        if target is not None:
            grads.of_matrix(target[width:], grad_kv, context)
            target = target[:width]
    grads.of_matrix(target, grad_projected, x_low)
    add_product(grad_x, grad_projected, in_weight)
    return [grad_x, grad_context] if into else [grad_x, grad_context, *grads.finished()]
