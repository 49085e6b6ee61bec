"""Attention in plain PyTorch. `keep` is a dropout mask, [heads, query rows, position of the key]."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbert_kernels.autograd import inside_functorch
from fastbert_kernels.dropout import reference_dropout, threshold
from fastbert_kernels.sequences import Sequences


def attention(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0, *, keep: Tensor | None = None
) -> Tensor:
    sequences = Sequences(cu_seqlens, max_seqlen)
    q, kv = qkv.split([1, 2], dim=1)
    return cross_attention(q.squeeze(1), kv, sequences, sequences, dropout_p, keep=keep)


@torch.compiler.disable
def cross_attention(
    q: Tensor, kv: Tensor, queries: Sequences, keys: Sequences, dropout_p: float = 0.0, *, keep: Tensor | None = None
) -> Tensor:
    on_gpu = q.is_cuda and q.numel() and kv.numel() and queries.count and min(queries.max_seqlen, keys.max_seqlen)
    attend = partial(_padded if on_gpu else _by_size, queries=queries, keys=keys, rate=dropout_p, keep=keep)
    # On a CPU, PyTorch's fused attention with dropout is slower than the plain steps.
    fused = not threshold(dropout_p) or (q.is_cuda and keep is None and dropout_p < 1)
    out = attend(q, kv, fused=fused)
    # torch.func's transforms take no such function, and have their own way to second derivatives.
    differentiable = out.requires_grad and not threshold(dropout_p) and not inside_functorch()
    return _TwiceDifferentiable.apply(out, q, kv, attend) if differentiable else out


class _TwiceDifferentiable(torch.autograd.Function):
    """Fused attention has no second derivative, so a backward that is to be differentiated takes the plain steps."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, q: Tensor, kv: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(q, kv)
        ctx.attend = attend
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not torch.is_grad_enabled():
            return grad, None, None, None
        inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in ctx.saved_tensors]
        return None, *torch.autograd.grad(ctx.attend(*inputs, fused=False), inputs, grad, create_graph=True), None


def _padded(
    q: Tensor, kv: Tensor, queries: Sequences, keys: Sequences, rate: float, keep: Tensor | None, fused: bool
) -> Tensor:
    """All sequences as one masked batch. No length is read on the host, so a CUDA graph can capture it."""

    def rows_of(sequences: Sequences, count: int) -> tuple[Tensor, Tensor]:
        rows = sequences.cu_seqlens[:-1, None] + torch.arange(sequences.max_seqlen, device=q.device)
        return rows.clamp(max=count - 1), rows < sequences.cu_seqlens[1:, None]

    (q_rows, _), (k_rows, real) = rows_of(queries, len(q)), rows_of(keys, len(kv))
    # Padding is cleared as well as masked: another sequence's infinity would survive a weight of zero.
    k, v = kv[k_rows].where(real[:, :, None, None, None], 0).permute(2, 0, 3, 1, 4).unbind()
    mask = None if keep is None else keep[:, q_rows, : keys.max_seqlen].transpose(0, 1)
    # A sequence with no key attends to its padding, and so gets zeros.
    seen = (real | ~real[:, :1])[:, None, None]
    out = _attend(q[q_rows].transpose(1, 2), k, v, rate, mask, fused, seen).transpose(1, 2)

    rows = torch.arange(len(q), device=q.device)
    owners = torch.searchsorted(queries.cu_seqlens[1:].long(), rows, right=True).clamp(max=queries.count - 1)
    out = out[owners, (rows - queries.cu_seqlens[owners]).clamp(max=queries.max_seqlen - 1)]
    too_long = (queries.cu_seqlens.diff() > queries.max_seqlen) | (keys.cu_seqlens.diff() > keys.max_seqlen)
    slack = rows >= queries.cu_seqlens[-1]
    return out.masked_fill(too_long[owners, None, None], torch.nan).masked_fill(slack[:, None, None], 0)


def _by_size(
    q: Tensor, kv: Tensor, queries: Sequences, keys: Sequences, rate: float, keep: Tensor | None, fused: bool
) -> Tensor:
    """Neighbouring sequences of the same size run as one batch."""
    runs = [(len(list(run)), *size) for size, run in groupby(zip(queries.lengths(), keys.lengths(), strict=True))]
    q_runs = _cut(q, [count * length for count, length, _ in runs])
    kv_runs = _cut(kv, [count * length for count, _, length in runs])
    outputs, row, heads = [], 0, q.shape[1:]
    for (count, q_length, k_length), q_run, kv_run in zip(runs, q_runs, kv_runs, strict=False):
        k, v = kv_run.view(count, k_length, 2, *heads).permute(2, 0, 3, 1, 4).unbind()
        mask, rows = None, count * q_length
        if keep is not None:
            mask = keep[:, row : row + rows, :k_length].unflatten(1, (count, q_length)).transpose(0, 1)
        out = _attend(q_run.view(count, q_length, *heads).transpose(1, 2), k, v, rate, mask, fused)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
        row += rows
    # Zeros that depend on the slack rows, so that a batch with no sequence still has a gradient.
    outputs += [torch.where(slack.new_zeros((), dtype=torch.bool), slack, 0) for slack in q_runs[len(runs) :]]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _cut(rows: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """A part for each size, and one for the slack if there is any."""
    slack = rows.shape[0] - sum(sizes)
    parts = [*sizes, slack] if slack else sizes
    return rows.split_with_sizes(parts) if len(parts) > 1 else (rows,)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, rate: float, keep: Tensor | None, fused: bool, seen: Tensor | None = None
) -> Tensor:
    if fused and q.numel() and k.numel():
        return F.scaled_dot_product_attention(q, k, v, seen, dropout_p=rate if threshold(rate) else 0.0)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = (scores if seen is None else scores.where(seen, -torch.inf)).softmax(-1)
    return reference_dropout(weights, rate, keep) @ v
