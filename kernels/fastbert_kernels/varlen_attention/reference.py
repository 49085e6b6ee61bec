"""Attention in plain PyTorch. `keep` is a dropout mask, [heads, query rows, position of the key]."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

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
        out = _attend(q_run.view(count, q_length, *heads).transpose(1, 2), k, v, dropout_p, mask)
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


def _attend(q: Tensor, k: Tensor, v: Tensor, rate: float, keep: Tensor | None) -> Tensor:
    if not threshold(rate) and q.numel() and k.numel():
        return F.scaled_dot_product_attention(q, k, v)
    weights = ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1)
    return reference_dropout(weights, rate, keep) @ v
