"""BERT's two sublayers on the kernels: each one's forward, what it saves, and its backward.

Writing backward by hand lets each bias gradient come from a kernel that already holds the data, and lets the matmul
that gives x's gradient add the residual's. Besides the two `Saved` records here, `fused_layer.py` saves
each sublayer's input and its weights, which under autocast are 16-bit copies.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastbert_kernels.blocks.bert.weights import BlockWeights
from fastbert_kernels.blocks.block import Call, Gradients, Inputs
from fastbert_kernels.layer_norm import launch as layer_norm
from fastbert_kernels.linear.launch import gelu_linear_backward, linear_gelu
from fastbert_kernels.sums import add_product
from fastbert_kernels.varlen_attention.launch import Attention


class AttentionSaved(NamedTuple):
    projected: Tensor
    """Q, K and V, [rows, 3 * width]. Q alone if K and V come from other rows, the context."""
    context_kv: Tensor | None
    attended: Tensor
    """Attention's output, [rows, width]."""
    log_sums: Any
    """Of each query's softmax, from which backward works the probabilities out again."""
    keep: Tensor | None
    """Attention's dropout mask, at one bit a score. The norms draw theirs again."""
    normalized: Tensor
    """The norm's output before its weight and bias, [rows, width]."""
    inverse_std: Tensor


def attention_forward(
    inputs: Inputs, weights: BlockWeights, call: Call, out_half: Tensor | None
) -> tuple[Tensor, AttentionSaved]:
    if inputs.context is None:
        projected, context_kv = linear(inputs.x_half, weights.in_weight, weights.in_bias), None
    else:
        inner = weights.out_weight.shape[1]
        projected = linear(inputs.x_half, weights.in_weight[:inner], weights.in_bias[:inner])
        context_kv = linear(inputs.context, weights.in_weight[inner:], weights.in_bias[inner:])
    attention = _attention(projected, context_kv, weights, call)
    attended, log_sums, keep = attention.forward(call.seed, training=call.save != "nothing")
    out, normalized, inverse_std = _project_add_norm(attended, inputs.x, weights, call, out_half)
    return out, AttentionSaved(projected, context_kv, attended, log_sums, keep, normalized, inverse_std)


def attention_backward(
    grad: Tensor, x_half: Tensor, context: Tensor | None, weights: BlockWeights, call: Call, saved: AttentionSaved,
    grads: Gradients,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    grad_x, grad_out = _norm_backward(grad, weights, call, saved, grads)
    grads.write_matrix(grads.of.out_weight, grad_out, saved.attended)
    grad_attended = torch.mm(grad_out, weights.out_weight)
    attention = _attention(saved.projected, saved.context_kv, weights, call)
    found: Any = attention.backward(grad_attended, saved.attended, saved.log_sums, saved.keep, bias=True)
    grad_projected, grad_kv, bias_sums = found
    grads.unfinished.append((bias_sums, (grads.of.in_bias,)))

    grad_context, in_weight, grad_in_weight = None, weights.in_weight, grads.of.in_weight
    if context is not None:
        inner = weights.out_weight.shape[1]
        grad_context, in_weight = torch.mm(grad_kv, in_weight[inner:]), in_weight[:inner]
        if grad_in_weight is not None:
            grads.write_matrix(grad_in_weight[inner:], grad_kv, context)
            grad_in_weight = grad_in_weight[:inner]
    grads.write_matrix(grad_in_weight, grad_projected, x_half)
    return add_product(grad_x, grad_projected, in_weight), grad_context


def _attention(projected: Tensor, context_kv: Tensor | None, weights: BlockWeights, call: Call) -> Attention:
    heads = weights.out_weight.shape[1] // call.settings.head_size
    return Attention(projected, context_kv, call.layout, call.settings.attention_dropout_p, heads)


class FeedForwardSaved(NamedTuple):
    gelu_input_or_slope: Any
    """[rows, inner]: GELU's input, or its derivative there if a fused matmul has worked that out."""
    activated: Any
    """GELU's output, [rows, inner], or None if backward is to write it again."""
    normalized: Tensor
    inverse_std: Tensor


def feed_forward_forward(
    inputs: Inputs, weights: BlockWeights, call: Call, out_half: Tensor | None
) -> tuple[Tensor, FeedForwardSaved]:
    input_or_slope, activated = linear_gelu(inputs.x_half, weights.in_weight, weights.in_bias, call.save)
    out, normalized, inverse_std = _project_add_norm(activated, inputs.x, weights, call, out_half)
    return out, FeedForwardSaved(input_or_slope, None if call.save == "input" else activated, normalized, inverse_std)


def feed_forward_backward(
    grad: Tensor, x_half: Tensor, context: Tensor | None, weights: BlockWeights, call: Call, saved: FeedForwardSaved,
    grads: Gradients,
) -> tuple[Tensor, None]:  # fmt: skip
    grad_x, grad_out = _norm_backward(grad, weights, call, saved, grads)
    grad_in, bias_sums, again = gelu_linear_backward(grad_out, weights.out_weight, saved.gelu_input_or_slope, call.save)
    grads.unfinished.append((bias_sums, (grads.of.in_bias,)))
    grads.write_matrix(grads.of.out_weight, grad_out, saved.activated if again is None else again)
    grads.write_matrix(grads.of.in_weight, grad_in, x_half)
    return add_product(grad_x, grad_in, weights.in_weight), None


def _project_add_norm(inner: Tensor, x: Tensor, weights: BlockWeights, call: Call, out_half: Tensor | None) -> Any:
    """How both sublayers end: a matmul, and then bias, dropout, residual and norm in one kernel."""
    return layer_norm.forward(
        linear(inner, weights.out_weight), weights.out_bias, x, weights.norm_weight, weights.norm_bias,
        call.settings.eps, call.settings.dropout_p, call.seed, call.save != "nothing", reuse_x=True, out_half=out_half,
    )  # fmt: skip


def _norm_backward(
    grad: Tensor, weights: BlockWeights, call: Call, saved: AttentionSaved | FeedForwardSaved, grads: Gradients
) -> tuple[Tensor, Tensor]:
    """The gradients of the residual and of the last matmul's output."""
    grad_out = torch.empty_like(saved.normalized)
    grad_x, sums = layer_norm.backward_partials(
        grad, saved.normalized, saved.inverse_std, weights.norm_weight, call.settings.dropout_p, call.seed, grad_out
    )
    grads.unfinished.append((sums, (grads.of.norm_weight, grads.of.norm_bias, grads.of.out_bias)))
    return grad_x, grad_out


def output_again(saved: AttentionSaved | FeedForwardSaved, weights: BlockWeights) -> Tensor:
    return torch.addcmul(weights.norm_bias, saved.normalized, weights.norm_weight)
