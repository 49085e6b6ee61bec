"""FlashAttention-2, which `FASTBERT_ATTENTION=flash` puts in the kernels' place: the package's, or else torch's."""

import functools
import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels.backend import choice
from fastbert_kernels.launch import private
from fastbert_kernels.sequences import Sequences

log = logging.getLogger(__name__)


def chosen() -> bool:
    return choice("FASTBERT_ATTENTION", "triton", "flash") == "flash"


def _from_the_package(q: Tensor, kv: Tensor, *arguments: Any) -> Tensor:
    from flash_attn import flash_attn_varlen_kvpacked_func

    deterministic = torch.are_deterministic_algorithms_enabled()
    return flash_attn_varlen_kvpacked_func(q, kv, *arguments, deterministic=deterministic)


def _from_torch(q: Tensor, kv: Tensor, *arguments: Any) -> Tensor:
    # Its heads are a multiple of 8 wide. Zeros change no score.
    size = q.shape[-1]
    q, k, v = (torch.nn.functional.pad(x, (0, -size % 8)) if size % 8 else x for x in (q, *kv.unbind(1)))
    return private("flash attention")(q, k, v, *arguments, False, False, scale=size**-0.5)[0][..., :size]


@functools.cache
def implementation() -> tuple[str, Callable[..., Tensor]]:
    """Its name, which is said once, and its function."""
    # FlashAttention-4 installs a folder of the same name, without this module.
    if importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn_2_cuda"):
        found = "the flash-attn package", _from_the_package
    elif private("flash attention") and torch.backends.cuda.is_flash_attention_available():
        found = "torch's own copy of FlashAttention-2", _from_torch
    else:
        raise ImportError(f"FASTBERT_ATTENTION=flash needs the flash-attn package under torch {torch.__version__}")
    if os.environ.get("RANK", "0") == "0":
        log.warning("fastbert: FASTBERT_ATTENTION=flash runs %s", found[0])
    return found


def cross_attention(q: Tensor, kv: Tensor, queries: Sequences, keys: Sequences, dropout_p: float) -> Tensor:
    _, attend = implementation()
    if q.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"FlashAttention takes bf16 or fp16, not {q.dtype}: use autocast, or unset FASTBERT_ATTENTION")
    if not q.shape[0] or not kv.shape[0]:
        # It cannot launch an empty grid.
        return q * 0 + kv[:0].sum()
    bounds = queries.cu_seqlens.int().contiguous(), keys.cu_seqlens.int().contiguous()
    # It leaves slack rows unwritten, in the output and in the gradients.
    rows = _without_slack(q, queries), _without_slack(kv, keys)
    longest = max(queries.max_seqlen, 1), max(keys.max_seqlen, 1)
    return _without_slack(attend(*rows, *bounds, *longest, dropout_p), queries)


def _without_slack(rows: Tensor, sequences: Sequences) -> Tensor:
    live = torch.arange(rows.shape[0], device=rows.device) < sequences.cu_seqlens[-1]
    return rows.where(live.view(-1, *[1] * (rows.ndim - 1)), 0)
