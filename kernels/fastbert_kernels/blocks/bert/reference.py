"""BERT's two sublayers in plain PyTorch. `fused.py` computes the same on the kernels."""

import torch.nn.functional as F
from torch import Tensor

from fastbert_kernels.blocks.bert.weights import BlockWeights
from fastbert_kernels.blocks.block import Call, Ops


def attention(x: Tensor, context: Tensor | None, weights: BlockWeights, call: Call, ops: Ops) -> Tensor:
    size, inner = call.settings.head_size, weights.out_weight.shape[1]
    if context is None:
        q, kv = F.linear(x, weights.in_weight, weights.in_bias).split([inner, 2 * inner], dim=1)
    else:
        q_weight, kv_weight = weights.in_weight.split([inner, 2 * inner])
        q_bias, kv_bias = weights.in_bias.split([inner, 2 * inner])
        q, kv = F.linear(x, q_weight, q_bias), F.linear(context, kv_weight, kv_bias)
    q, kv = q.unflatten(1, (inner // size, size)), kv.unflatten(1, (2, inner // size, size))
    attended = ops.cross_attention(q, kv, call.layout.queries, call.layout.keys, call.settings.attention_dropout_p)
    return _project_add_norm(attended.flatten(1), x, weights, call, ops)


def feed_forward(x: Tensor, context: Tensor | None, weights: BlockWeights, call: Call, ops: Ops) -> Tensor:
    return _project_add_norm(F.gelu(F.linear(x, weights.in_weight, weights.in_bias)), x, weights, call, ops)


def _project_add_norm(inner: Tensor, x: Tensor, weights: BlockWeights, call: Call, ops: Ops) -> Tensor:
    out, settings = F.linear(inner, weights.out_weight, weights.out_bias), call.settings
    norm = (weights.norm_weight, weights.norm_bias)
    return ops.add_layer_norm(out, x, *norm, dropout_p=settings.dropout_p, eps=settings.eps)
