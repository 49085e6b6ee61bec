"""The two halves of an encoder layer in plain PyTorch. `keep` and `attention_keep` are dropout masks."""

import torch.nn.functional as F
from torch import Tensor

from fastbert_kernels.blocks.weights import BlockWeights
from fastbert_kernels.layer_norm.reference import add_layer_norm
from fastbert_kernels.sequences import Sequences
from fastbert_kernels.varlen_attention.reference import attention, cross_attention


def _finish(inner: Tensor, x: Tensor, weights: BlockWeights, rate: float, eps: float, keep: Tensor | None) -> Tensor:
    out = F.linear(inner, weights.out_weight, weights.out_bias)
    return add_layer_norm(out, x, weights.norm_weight, weights.norm_bias, dropout_p=rate, eps=eps, keep=keep)


def project_apart(x: Tensor, tokens: Tensor, weights: BlockWeights, heads: int) -> tuple[Tensor, Tensor]:
    """The queries of x, and the keys and values of `tokens`."""
    inner = weights.out_weight.shape[1]
    q_weight, kv_weight = weights.in_weight.split([inner, 2 * inner])
    q_bias, kv_bias = weights.in_bias.split([inner, 2 * inner])
    q = F.linear(x, q_weight, q_bias).unflatten(1, (heads, -1))
    return q, F.linear(tokens, kv_weight, kv_bias).unflatten(1, (2, heads, -1))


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
    attention_keep: Tensor | None = None,
    keep: Tensor | None = None,
) -> Tensor:
    if context is None:
        qkv = F.linear(x, weights.in_weight, weights.in_bias).unflatten(1, (3, heads, -1))
        attended = attention(qkv, *sequences, attention_dropout_p, keep=attention_keep)
    else:
        tokens, keys = context
        q, kv = project_apart(x, tokens, weights, heads)
        attended = cross_attention(q, kv, sequences, keys, attention_dropout_p, keep=attention_keep)
    return _finish(attended.flatten(1), x, weights, dropout_p, eps, keep)


def feed_forward_block(
    x: Tensor, weights: BlockWeights, *, dropout_p: float = 0.0, eps: float = 1e-12, keep: Tensor | None = None
) -> Tensor:
    return _finish(F.gelu(F.linear(x, weights.in_weight, weights.in_bias)), x, weights, dropout_p, eps, keep)
