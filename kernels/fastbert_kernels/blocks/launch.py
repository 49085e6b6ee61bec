"""The two halves of an encoder layer as straight runs of launches.

Writing backward by hand lets each bias gradient come from a kernel that already holds the data, and lets
the matmul that gives x's gradient add the residual's. `x_low` is x in the matmuls' type: x itself, but for
autocast, where the residual stream stays in fp32.
"""

import torch
from torch import Tensor

from fastbert_kernels.layer_norm import launch as layer_norm
from fastbert_kernels.linear.launch import gelu_linear_backward, linear_gelu
from fastbert_kernels.sequences import Sequences
from fastbert_kernels.sums import add_product, column_sums
from fastbert_kernels.varlen_attention.launch import Attention


def _finish_backward(
    grad: Tensor, inner: Tensor, normalized: Tensor, inverse_std: Tensor, norm_weight: Tensor, rate: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, list[Tensor]]:  # fmt: skip
    """Back through the norm: gradients of the residual, of the last matmul's output, and of four parameters."""
    grad_out = torch.empty_like(grad, dtype=inner.dtype)
    grad_x, *grad_norm, grad_bias = layer_norm.backward(
        grad, normalized, inverse_std, norm_weight, rate, seed, grad_out
    )
    return grad_x, grad_out, [grad_out.T @ inner, grad_bias, *grad_norm]


def feed_forward(
    x: Tensor, x_low: Tensor, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    norm_weight: Tensor, norm_bias: Tensor, eps: float, rate: float, seed: Tensor | None, training: bool,
) -> list[Tensor]:  # fmt: skip
    pre, inner = linear_gelu(x_low, in_weight, in_bias, "traced" if training else "nothing")
    normed = layer_norm.forward(inner @ out_weight.T, out_bias, x, norm_weight, norm_bias, eps, rate, seed, training)
    return [*normed, x.new_empty(0) if pre is None else pre, inner]


def feed_forward_backward(
    grad: Tensor, x_low: Tensor, in_weight: Tensor, out_weight: Tensor, norm_weight: Tensor, rate: float,
    seed: Tensor | None, normalized: Tensor, inverse_std: Tensor, pre: Tensor, inner: Tensor,
) -> list[Tensor]:  # fmt: skip
    grad_x, grad_out, later = _finish_backward(grad, inner, normalized, inverse_std, norm_weight, rate, seed)
    grad_pre, bias_sums, _ = gelu_linear_backward(grad_out, out_weight, pre, "traced")
    (grad_in_bias,) = column_sums(bias_sums, in_weight.dtype)
    return [add_product(grad_x, grad_pre, in_weight), grad_pre.T @ x_low, grad_in_bias, *later]


def attend(
    x: Tensor, x_low: Tensor, context: Tensor | None, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor,
    out_bias: Tensor, norm_weight: Tensor, norm_bias: Tensor, q_bounds: Tensor, q_longest: int, k_bounds: Tensor,
    k_longest: int, heads: int, attention_rate: float, eps: float, rate: float, seed: Tensor | None, training: bool,
) -> list[Tensor]:  # fmt: skip
    """One seed serves both dropouts, which use different Philox counters."""
    width = out_weight.shape[1]

    def project(rows: Tensor, part: slice) -> Tensor:
        return torch.addmm(in_bias[part], rows, in_weight[part].T).unflatten(1, (-1, heads, width // heads))

    projected = project(x_low, slice(None if context is None else width))
    kv = None if context is None else project(context, slice(width, None))
    queries, keys = Sequences(q_bounds, q_longest), Sequences(k_bounds, k_longest)
    inner, log_sums, keep = Attention(projected, kv, queries, keys, attention_rate).forward(seed, training)
    out = inner.flatten(1) @ out_weight.T
    normed = layer_norm.forward(out, out_bias, x, norm_weight, norm_bias, eps, rate, seed, training)
    return [*normed, *(x.new_empty(0) if saved is None else saved for saved in (projected, kv, inner, log_sums, keep))]


def attend_backward(
    grad: Tensor, x_low: Tensor, context: Tensor | None, in_weight: Tensor, out_weight: Tensor, norm_weight: Tensor,
    q_bounds: Tensor, q_longest: int, k_bounds: Tensor, k_longest: int, attention_rate: float, rate: float,
    seed: Tensor | None, normalized: Tensor, inverse_std: Tensor, projected: Tensor, kv: Tensor, inner: Tensor,
    log_sums: Tensor, keep: Tensor,
) -> list[Tensor]:  # fmt: skip
    grad_x, grad_out, later = _finish_backward(grad, inner.flatten(1), normalized, inverse_std, norm_weight, rate, seed)
    queries, keys = Sequences(q_bounds, q_longest), Sequences(k_bounds, k_longest)
    attention = Attention(projected, None if context is None else kv, queries, keys, attention_rate)
    grad_projected, grad_kv, bias_sums = attention.backward(grad_out @ out_weight, inner, log_sums, keep, bias=True)

    grad_projected, grad_weight = grad_projected.flatten(1), torch.empty_like(in_weight)
    own = grad_projected.shape[1]
    torch.mm(grad_projected.T, x_low, out=grad_weight[:own])
    add_product(grad_x, grad_projected, in_weight[:own])
    grad_context = grad.new_empty(0)
    if context is not None and grad_kv is not None:
        torch.mm(grad_kv.flatten(1).T, context, out=grad_weight[own:])
        grad_context = grad_kv.flatten(1) @ in_weight[own:]
    return [grad_x, grad_context, grad_weight, *column_sums(bias_sums, in_weight.dtype), *later]
