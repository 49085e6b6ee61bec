"""Attention with dropout, as PyTorch alone gives it to the rivals. All tensors are [tokens, heads, dim]."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastbert_kernels import Sequences
from fastbert_kernels.varlen_attention.reference import cross_attention


def _full_rows(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, length: int, rate: float) -> Tensor:
    q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate).transpose(1, 2).flatten(0, 1)


def flash(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, longest: int, rate: float) -> Tensor:
    """`cu_seqlens` are int32, or None if every row is full. Only aten's op takes them and dropout."""
    if cu_seqlens is None:
        return _full_rows(SDPBackend.FLASH_ATTENTION, q, k, v, longest, rate)
    return torch.ops.aten._flash_attention_forward(
        q, k, v, cu_seqlens, cu_seqlens, longest, longest, rate, False, False
    )[0]


def cudnn(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, longest: int, rate: float) -> Tensor:
    if cu_seqlens is None:
        return _full_rows(SDPBackend.CUDNN_ATTENTION, q, k, v, longest, rate)
    return _ragged_cudnn(q.contiguous(), k.contiguous(), v.contiguous(), cu_seqlens, longest, rate)


@torch.compiler.disable
def _ragged_cudnn(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, rate: float) -> Tensor:
    """The op has no shape function, so it cannot be traced."""
    return torch.ops.aten._cudnn_attention_forward(q, k, v, None, cu_seqlens, cu_seqlens, longest, longest, True, rate)[
        0
    ]


@torch.compiler.disable
def by_sequence(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, longest: int, rate: float) -> Tensor:
    """PyTorch has no fused attention with dropout for a CPU, so this is the plain PyTorch that fastbert runs there."""
    sequences = Sequences(torch.arange(0, len(q) + 1, longest) if cu_seqlens is None else cu_seqlens, longest)
    return cross_attention(q, torch.stack([k, v], 1), sequences, sequences, rate)


KERNELS = {"flash": flash, "cudnn": cudnn}
