"""The two halves of a post-norm encoder layer, over packed rows [tokens, width]."""

import torch.nn.functional as F
from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.autograd import backward_follows, differentiable
from fastbert_kernels.backend import compute_dtype, use_triton
from fastbert_kernels.blocks import launch, reference
from fastbert_kernels.blocks.weights import BlockWeights
from fastbert_kernels.layer_norm.op import add_layer_norm
from fastbert_kernels.sequences import Sequences
from fastbert_kernels.varlen_attention import flash

_attention_block = differentiable(
    "attention_block",
    launch.attend,
    launch.attend_backward,
    outputs=("out", "normalized", "inverse_std", "projected", "kv", "inner", "log_sums", "keep"),
    gradients=("x", "context", *BlockWeights._fields),
)
_feed_forward_block = differentiable(
    "feed_forward_block",
    launch.feed_forward,
    launch.feed_forward_backward,
    outputs=("out", "normalized", "inverse_std", "gelu_saved", "inner"),
    gradients=("x", *BlockWeights._fields),
)


def _cast(x: Tensor, weights: BlockWeights) -> tuple[Tensor, BlockWeights]:
    """The matmuls' operands in their type. Nothing is copied unless autocast is on."""
    dtype = compute_dtype(weights.in_weight)
    return x.detach().to(dtype), BlockWeights._make([*(weight.to(dtype) for weight in weights[:3]), *weights[3:]])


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
    weights.check(x, weights.in_weight.shape[0] // (3 * heads) * heads)
    sequences.check(x)
    if tokens is not None:
        keys.check(tokens)
        if keys.count != sequences.count:
            raise ValueError(f"x has {sequences.count} sequences and its context has {keys.count}")
    if not use_triton(x):
        options = {"attention_dropout_p": attention_dropout_p, "dropout_p": dropout_p, "eps": eps}
        return reference.attention_block(x, weights, sequences, heads, context=context, **options)  # type: ignore[arg-type]
    if flash.chosen():
        q, kv = reference.project_apart(x, x if tokens is None else tokens, weights, heads)
        out = F.linear(flash.cross_attention(q, kv, sequences, keys, attention_dropout_p).flatten(1), *weights[2:4])
        return add_layer_norm(out, x, weights.norm_weight, weights.norm_bias, dropout_p=dropout_p, eps=eps)
    x_low, weights = _cast(x, weights)
    rows = (x, x_low, None if tokens is None else tokens.to(x_low.dtype))
    seed = dropout.draw_seed(x.device, attention_dropout_p, dropout_p)
    settings = (heads, attention_dropout_p, eps, dropout_p, seed, backward_follows(x, tokens, *weights))
    return _attention_block(*rows, *weights, *sequences, *keys, *settings)


def feed_forward_block(x: Tensor, weights: BlockWeights, *, dropout_p: float = 0.0, eps: float = 1e-12) -> Tensor:
    """norm(dropout(out(gelu(in(x)))) + x)."""
    weights.check(x, weights.in_weight.shape[0])
    if not use_triton(x):
        return reference.feed_forward_block(x, weights, dropout_p=dropout_p, eps=eps)
    x_low, weights = _cast(x, weights)
    seed = dropout.draw_seed(x.device, dropout_p)
    return _feed_forward_block(x, x_low, *weights, eps, dropout_p, seed, backward_follows(x, *weights))
