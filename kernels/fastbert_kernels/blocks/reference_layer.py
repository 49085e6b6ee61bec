"""A layer op by op, with autograd's own backward: the path of CPUs and of GPUs before Ampere, and the tests' oracle."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels.blocks.block import Block, Call, Ops, Settings, Weights
from fastbert_kernels.dropout import kernel_mask
from fastbert_kernels.layer_norm import op as norm
from fastbert_kernels.layer_norm import reference as plain_norm
from fastbert_kernels.sequences import AttentionLayout, Sequences
from fastbert_kernels.varlen_attention import op as attention
from fastbert_kernels.varlen_attention import reference as plain_attention

PLAIN_OPS = Ops(plain_attention.cross_attention, plain_norm.add_layer_norm)
PUBLIC_OPS = Ops(attention.cross_attention, norm.add_layer_norm)
"""With FASTBERT_ATTENTION=flash these are FlashAttention-2 and the norm's kernel."""


def ops_with_kernel_masks(seed: Tensor) -> Ops:
    """Plain PyTorch that drops what the kernels would drop with this seed."""

    def cross_attention(q: Tensor, kv: Tensor, queries: Sequences, keys: Sequences, rate: float) -> Tensor:
        masks = [kernel_mask(seed, rate, range(len(q)), keys.max_seqlen, head) for head in range(q.shape[1])]
        return plain_attention.cross_attention(q, kv, queries, keys, rate, keep=torch.stack(masks))

    def add_layer_norm(x: Tensor, *arguments: Any, dropout_p: float, **options: Any) -> Tensor:
        keep = kernel_mask(seed, dropout_p, range(len(x)), x.shape[1])
        return plain_norm.add_layer_norm(x, *arguments, dropout_p=dropout_p, keep=keep, **options)

    return Ops(cross_attention, add_layer_norm)


def reference_layer(
    block: Block, weights: Sequence[Weights], settings: Sequence[Settings], x: Tensor, context: Tensor | None,
    layout: AttentionLayout, ops: Sequence[Ops],
) -> Tensor:  # fmt: skip
    """`weights`, `settings` and `ops` have an entry for each sublayer."""
    if context is None:
        x, context = layout.select(x)
    for sublayer, named, setting, own_ops in zip(block.sublayers, weights, settings, ops, strict=True):
        stacked = sublayer.weights(*[torch.cat(weight) if type(weight) is tuple else weight for weight in named])
        x, context = sublayer.reference(x, context, stacked, Call(setting, layout), own_ops), None
    return x
