"""Attention by the flash-attn package, which `FASTBERT_ATTENTION=flash` puts in the kernels' place."""

import torch
from torch import Tensor

from fastbert_kernels.backend import choice
from fastbert_kernels.sequences import Sequences


def chosen() -> bool:
    return choice("FASTBERT_ATTENTION", "triton", "flash") == "flash"


def cross_attention(q: Tensor, kv: Tensor, queries: Sequences, keys: Sequences, dropout_p: float) -> Tensor:
    try:
        from flash_attn import flash_attn_varlen_kvpacked_func
    except ImportError as error:
        raise ImportError("FASTBERT_ATTENTION=flash needs `pip install flash-attn --no-build-isolation`") from error
    if q.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"flash-attn takes bf16 or fp16, not {q.dtype}: use autocast, or unset FASTBERT_ATTENTION")
    if not q.shape[0] or not kv.shape[0]:
        # flash-attn cannot launch an empty grid.
        return q * 0 + kv[:0].sum()
    bounds = queries.cu_seqlens.int().contiguous(), keys.cu_seqlens.int().contiguous()
    # It leaves slack rows unwritten, in the output and in the gradients.
    rows = _without_slack(q, queries), _without_slack(kv, keys)
    longest = max(queries.max_seqlen, 1), max(keys.max_seqlen, 1)
    options = {"dropout_p": dropout_p, "deterministic": torch.are_deterministic_algorithms_enabled()}
    return _without_slack(flash_attn_varlen_kvpacked_func(*rows, *bounds, *longest, **options), queries)


def _without_slack(rows: Tensor, sequences: Sequences) -> Tensor:
    live = torch.arange(rows.shape[0], device=rows.device) < sequences.cu_seqlens[-1]
    return rows.where(live.view(-1, *[1] * (rows.ndim - 1)), 0)
