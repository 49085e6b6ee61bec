"""Bias, dropout, residual and layer norm in plain PyTorch. `keep` is a dropout mask shaped like x."""

import torch.nn.functional as F
from torch import Tensor

from fastbert_kernels.dropout import reference_dropout


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    x_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-12,
    keep: Tensor | None = None,
) -> Tensor:
    x = reference_dropout(x if x_bias is None else x + x_bias.to(x.dtype), dropout_p, keep)
    x = x if residual is None else x + residual
    return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype), bias.to(x.dtype), eps).to(x.dtype)
