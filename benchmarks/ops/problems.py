"""Each differentiable op: its inputs, and every way of computing it. A rival is imported only when it is called."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import fastbert_kernels as ops
from benchmarks.floors import Shape
from benchmarks.systems.attention import cudnn, flash
from benchmarks.timing import DEVICE, DTYPE
from fastbert.data.ragged import cumulative, ranges

EPS = 1e-12


@dataclass
class Problem:
    inputs: list[Tensor]
    systems: dict[str, Callable[..., Tensor]]
    """Each takes the dropout rate, and reads what it needs of the inputs."""
    unpad: Callable[[Tensor], Tensor] = lambda out: out


def leaf(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=DTYPE, device=DEVICE) * scale).requires_grad_()


def attention(shape: Shape) -> Problem:
    """Each system gets the layout that suits it, and none pays for a conversion."""
    longest, qkv = int(shape.lengths.max()), leaf(shape.tokens, 3, shape.heads, shape.width // shape.heads)
    cu_seqlens = torch.tensor(cumulative(shape.lengths), dtype=torch.int32, device=DEVICE)
    real, ragged = torch.arange(longest, device=DEVICE) < cu_seqlens.diff()[:, None], shape.lengths.min() < longest
    rows = torch.tensor(np.argwhere(np.arange(longest) < shape.lengths[:, None]).T, device=DEVICE).unbind()
    table = qkv.new_zeros((*real.shape, *qkv.shape[1:])).index_put(rows, qkv.detach())
    q, k, v = (x.detach().contiguous().requires_grad_() for x in qkv.unbind(1))
    padded = [x.contiguous().transpose(1, 2).requires_grad_() for x in table.unbind(2)]
    mask = real[:, None, None] if ragged else None

    def flash_attn(rate: float) -> Tensor:
        from flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func

        if ragged:
            return flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, longest, rate)
        return flash_attn_qkvpacked_func(qkv.unflatten(0, (-1, longest)), rate).flatten(0, 1)

    arguments = (q, k, v, cu_seqlens if ragged else None, longest)
    systems: dict[str, Callable[..., Tensor]] = {
        "fastbert": partial(ops.attention, qkv, cu_seqlens, longest),
        "eager": lambda rate: F.scaled_dot_product_attention(padded[0], padded[1], padded[2], mask, rate),
        "flash-attn": flash_attn,
        "torch-flash": partial(flash, *arguments),
        "torch-cudnn": partial(cudnn, *arguments),
    }
    return Problem([qkv, q, k, v, *padded], systems, lambda out: out.transpose(1, 2)[rows] if out.ndim == 4 else out)


def layer_norm(shape: Shape) -> Problem:
    """With no bias on x, which a rival's matmul would have added."""
    x, residual = leaf(shape.tokens, shape.width), leaf(shape.tokens, shape.width)
    weight, bias = leaf(shape.width), leaf(shape.width)

    def liger(rate: float) -> Tensor:
        from liger_kernel.transformers.functional import liger_layer_norm

        return liger_layer_norm(F.dropout(x, rate) + residual, weight, bias, EPS)

    def flash_attn(rate: float) -> Tensor:
        from flash_attn.ops.triton.layer_norm import layer_norm_fn

        return layer_norm_fn(x, weight, bias, residual=residual, eps=EPS, dropout_p=rate)

    def apex(rate: float) -> Tensor:
        from apex.normalization.fused_layer_norm import fused_layer_norm_affine

        return fused_layer_norm_affine(F.dropout(x, rate) + residual, weight, bias, weight.shape, EPS)

    systems: dict[str, Callable[..., Tensor]] = {
        "fastbert": lambda rate: ops.add_layer_norm(x, residual, weight, bias, dropout_p=rate),
        "eager": lambda rate: F.layer_norm(F.dropout(x, rate) + residual, weight.shape, weight, bias, EPS),
    }
    return Problem([x, residual, weight, bias], systems | {"liger": liger, "flash-attn": flash_attn, "apex": apex})


def softmax(shape: Shape) -> Problem:
    """On the labelled rows alone. Rivals get the vocabulary already padded, which fastbert does while it is timed."""
    hidden, labels = leaf(shape.labels, shape.width), torch.randint(shape.vocabulary, (shape.labels,), device=DEVICE)
    table, table_bias = leaf(shape.vocabulary, shape.width, scale=0.1), leaf(shape.vocabulary)
    extra = -shape.vocabulary % 64
    weight = F.pad(table.detach(), (0, 0, 0, extra)).requires_grad_()
    bias = F.pad(table_bias.detach(), (0, extra), value=-1e4).requires_grad_()

    def liger_chunked(rate: float) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return liger_fused_linear_cross_entropy(hidden, weight, labels, bias)

    def liger(rate: float) -> Tensor:
        from liger_kernel.transformers.functional import liger_cross_entropy

        return liger_cross_entropy(F.linear(hidden, weight, bias), labels)

    def flash_attn(rate: float) -> Tensor:
        from flash_attn.losses.cross_entropy import CrossEntropyLoss

        return CrossEntropyLoss(inplace_backward=True)(F.linear(hidden, weight, bias), labels)

    systems: dict[str, Callable[..., Tensor]] = {
        "fastbert": lambda rate: ops.linear_cross_entropy(hidden, table, table_bias, labels, select_rows=False),
        "eager": lambda rate: F.cross_entropy(F.linear(hidden, weight, bias), labels),
    }
    rivals = {"liger": liger, "liger-chunked": liger_chunked, "flash-attn": flash_attn}
    return Problem([hidden, table, table_bias, weight, bias], systems | rivals)


def feed_forward(shape: Shape) -> Problem:
    width, wide = shape.width, 4 * shape.width
    x, matrices = leaf(shape.tokens, width), [leaf(*size, scale=0.02) for size in [(wide, width), (width, wide)]]
    weights = ops.BlockWeights(matrices[0], leaf(wide), matrices[1], leaf(width), leaf(width), leaf(width))

    def ours(rate: float) -> Tensor:
        return ops.feed_forward_block(x, weights, dropout_p=rate)

    def eager(rate: float) -> Tensor:
        out = F.linear(F.gelu(F.linear(x, weights.in_weight, weights.in_bias)), weights.out_weight, weights.out_bias)
        return F.layer_norm(F.dropout(out, rate) + x, (width,), weights.norm_weight, weights.norm_bias, EPS)

    return Problem([x, *weights], {"fastbert": ours, "fastbert-triton-matmul": ours, "eager": eager})


def embedding(shape: Shape) -> Problem:
    positions = torch.tensor(ranges(shape.lengths * 0, shape.lengths), device=DEVICE)
    ids = [torch.randint_like(positions, shape.vocabulary), positions, torch.randint_like(positions, 2)]
    tables = [leaf(rows, shape.width) for rows in (shape.vocabulary, max(512, int(shape.lengths.max())), 2)]
    weight, bias = leaf(shape.width), leaf(shape.width)

    def eager(rate: float) -> Tensor:
        x = F.embedding(ids[0], tables[0]) + F.embedding(ids[1], tables[1]) + F.embedding(ids[2], tables[2])
        return F.dropout(F.layer_norm(x, weight.shape, weight, bias, EPS), rate)

    def ours(rate: float) -> Tensor:
        return ops.embed_layer_norm(ids, tables, weight, bias, dropout_p=rate)

    return Problem([*tables, weight, bias], {"fastbert": ours, "eager": eager})
