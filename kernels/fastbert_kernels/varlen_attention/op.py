"""Attention over packed sequences."""

from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.autograd import backward_follows, differentiable
from fastbert_kernels.backend import compute_dtype, use_triton
from fastbert_kernels.sequences import AttentionLayout, Sequences, sequences_from
from fastbert_kernels.varlen_attention import flash, reference
from fastbert_kernels.varlen_attention.launch import Attention


def _forward(
    projected: Tensor, context: Tensor | None, q_bounds: Tensor, q_longest: int, k_bounds: Tensor, k_longest: int,
    rate: float, seed: Tensor | None, training: bool,
) -> list[Tensor]:  # fmt: skip
    layout = AttentionLayout(Sequences(q_bounds, q_longest), Sequences(k_bounds, k_longest))
    results = Attention(projected, context, layout, rate).forward(seed, training)
    return [projected.new_empty(0) if result is None else result for result in results]


def _backward(
    grad: Tensor, projected: Tensor, context: Tensor | None, q_bounds: Tensor, q_longest: int, k_bounds: Tensor,
    k_longest: int, rate: float, out: Tensor, log_sums: Tensor, keep: Tensor,
) -> list[Tensor]:  # fmt: skip
    layout = AttentionLayout(Sequences(q_bounds, q_longest), Sequences(k_bounds, k_longest))
    grad_projected, grad_context, _ = Attention(projected, context, layout, rate).backward(grad, out, log_sums, keep)
    return [grad_projected, grad.new_empty(0) if grad_context is None else grad_context]


_attention = differentiable(
    "attention", _forward, _backward, outputs=("out", "log_sums", "keep"), gradients=("projected", "context")
)


def attention(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0) -> Tensor:
    """Self-attention within each sequence: [tokens, 3, heads, dim] -> [tokens, heads, dim]. Slack rows get zeros."""
    if qkv.ndim != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must be [tokens, 3, heads, dim], not {list(qkv.shape)}")
    sequences = sequences_from(cu_seqlens, max_seqlen, qkv)
    qkv = qkv.to(compute_dtype(qkv))
    if not use_triton(qkv):
        return reference.attention(qkv, *sequences, dropout_p)
    if flash.chosen():
        return flash.cross_attention(qkv[:, 0], qkv[:, 1:], sequences, sequences, dropout_p)
    seed = dropout.draw_seed(qkv.device, dropout_p)
    return _attention(qkv, None, *sequences, *sequences, dropout_p, seed, backward_follows(qkv))


def cross_attention(q: Tensor, kv: Tensor, queries: Sequences, keys: Sequences, dropout_p: float = 0.0) -> Tensor:
    """Each sequence of `q` [rows, heads, dim] attends to its sequence of `kv` [tokens, 2, heads, dim]."""
    if q.ndim != 3 or kv.shape[1:] != (2, *q.shape[1:]) or queries.count != keys.count:
        raise ValueError(f"q {list(q.shape)} and kv {list(kv.shape)} must agree in heads, dim and sequences")
    queries.check(q)
    keys.check(kv)
    q, kv = q.to(compute_dtype(q)), kv.to(compute_dtype(q))
    if not use_triton(q):
        return reference.cross_attention(q, kv, queries, keys, dropout_p)
    if flash.chosen():
        return flash.cross_attention(q, kv, queries, keys, dropout_p)
    seed = dropout.draw_seed(q.device, dropout_p)
    return _attention(q[:, None], kv, *queries, *keys, dropout_p, seed, backward_follows(q, kv))
