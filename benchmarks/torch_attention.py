"""The two fast attention kernels inside PyTorch that have dropout. All tensors are [tokens, heads, dim]."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def _full_rows(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, length: int, rate: float) -> Tensor:
    q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate).transpose(1, 2).flatten(0, 1)


def flash(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, rate: float) -> Tensor:
    """`bounds` are int32 cumulative lengths, or None if every row is full. Only aten's op takes them and dropout."""
    if bounds is None:
        return _full_rows(SDPBackend.FLASH_ATTENTION, q, k, v, longest, rate)
    return torch.ops.aten._flash_attention_forward(q, k, v, bounds, bounds, longest, longest, rate, False, False)[0]


def cudnn(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, rate: float) -> Tensor:
    if bounds is None:
        return _full_rows(SDPBackend.CUDNN_ATTENTION, q, k, v, longest, rate)
    return _ragged_cudnn(q.contiguous(), k.contiguous(), v.contiguous(), bounds, longest, rate)


@torch.compiler.disable
def _ragged_cudnn(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, rate: float) -> Tensor:
    """The op has no shape function, so it cannot be traced."""
    return torch.ops.aten._cudnn_attention_forward(q, k, v, None, bounds, bounds, longest, longest, True, rate)[0]


KERNELS = {"flash": flash, "cudnn": cudnn}
