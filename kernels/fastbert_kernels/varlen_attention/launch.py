"""The launches for attention."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.backend import dot_precision, launch
from fastbert_kernels.sequences import Sequences
from fastbert_kernels.tuning import Tile, chosen
from fastbert_kernels.varlen_attention.backward_kernels import (
    attention_key_gradient_kernel,
    attention_query_gradient_kernel,
)
from fastbert_kernels.varlen_attention.forward_kernels import attention_forward_kernel, attention_mask_kernel
from fastbert_kernels.varlen_attention.tiles import PADDING

MAX_HEAD_SIZE = 128
# No tile has more keys than this.
MOST_KEYS = 128
UNLIMITED = 1 << 30


@cache
def _options(tile: Tile, heads: int, dim: int, cross: bool, precision: str) -> dict[str, Any]:
    q_parts, k_parts = (1, 2) if cross else (3, 3)
    strides = {"Q_STRIDE": q_parts * heads * dim, "K_STRIDE": k_parts * heads * dim}
    return {**strides, "HEADS": heads, "DIM": dim, "PRECISION": precision, **tile.options("QUERIES", "KEYS")}


def _larger(one: Any, other: Any) -> Any:
    return max(one, other) if type(one) is type(other) is int else torch.sym_max(one, other)


def _blocks(longest: Any, block: int) -> Any:
    """At least one, which clears the slack rows."""
    return (_larger(longest, 1) + block - 1) // block


class Attention:
    """The launches for one layout of queries and keys. All tensors are contiguous.

    `projected` is [tokens, 3, heads, dim]. With a `context` [keys, 2, heads, dim] it is [queries, 1, heads, dim].
    If `heads` is given, those and the output are flat rows instead, as matmuls give and take them.
    """

    def __init__(
        self, projected: Tensor, context: Tensor | None, queries: Sequences, keys: Sequences, rate: float,
        heads: int | None = None,
    ) -> None:  # fmt: skip
        if heads is None:
            tokens, _, heads, dim = projected.shape
            self.out_shape: tuple[int, ...] = (tokens, heads, dim)
        else:
            tokens, width = projected.shape
            dim = width // (3 * heads if context is None else heads)
            self.out_shape = (tokens, heads * dim)
        if dim > MAX_HEAD_SIZE:
            raise ValueError(f"the attention kernel takes heads of up to {MAX_HEAD_SIZE} values, not {dim}")
        self.projected, self.context, self.tokens, self.heads = projected, context, tokens, int(heads)
        self.threshold, self.keep_scale = dropout.threshold(rate), dropout.keep_scale(rate)
        self.sequences, self.q_longest, self.k_longest = queries.count, queries.max_seqlen, keys.max_seqlen
        # Whole tiles of keys, so that reading a tile's mask needs no bounds check.
        self.words = _blocks(self.k_longest, MOST_KEYS) * (MOST_KEYS // 32)
        self.key_tokens = tokens if context is None else context.shape[0]
        sizes = (self.sequences, tokens, self.key_tokens, self.q_longest, self.k_longest, self.words)
        self.layout = (queries.cu_seqlens, keys.cu_seqlens, *sizes)
        self.shape = (int(dim), isinstance(self.k_longest, int) and self.k_longest > MOST_KEYS)
        self.constants = (self.heads, int(dim), context is not None, dot_precision(projected.dtype))

    def _launch(self, kernel: Any, blocks: int, tile: Tile, *arguments: Any, **form: bool) -> None:
        launch(
            kernel, (blocks * self.heads,), self.projected, self.context, *arguments, *self.layout,
            **_options(tile, *self.constants), **form,
        )  # fmt: skip

    def forward(self, seed: Tensor | None, training: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, each row's log2 of its softmax sum if `training`, and the mask if anything is dropped."""
        new_empty, heads, sequences = self.projected.new_empty, self.heads, self.sequences
        tile = chosen("attention forward", self.projected, self.shape, sequences * heads)
        rows = (self.tokens // PADDING.value + sequences) * PADDING.value
        out, keep = new_empty(self.out_shape), None
        log_sums = new_empty((heads, rows), dtype=torch.float32) if training else None
        if self.threshold:
            keep = new_empty((heads, self.words, rows), dtype=torch.int32)
            grid = (sequences * heads * _blocks(self.q_longest, 128),)
            launch(
                attention_mask_kernel,
                grid,
                keep,
                seed,
                *self.layout,
                HEADS=heads,
                QUERIES=128,
                THRESHOLD=self.threshold,
            )
        blocks = (sequences + 1) * _blocks(self.q_longest, tile.rows)
        self._launch(attention_forward_kernel, blocks, tile, out, log_sums, keep, self.keep_scale)
        return out, log_sums, keep

    def backward(
        self, grad: Tensor, out: Tensor, log_sums: Tensor, keep: Tensor | None, bias: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of `projected` and `context`, and with `bias` partial column sums [1, slots, 3 * width]."""
        sequences, width = self.sequences, self.heads * self.shape[0]
        whole, query_tile, key_tile = chosen("attention backward", grad, self.shape, sequences * self.heads)
        long = self.k_longest > whole.columns
        partial, short, slot_rows, slots = None, UNLIMITED, UNLIMITED, sequences
        if long:
            if key_tile:
                short, slot_rows = whole.columns, min(query_tile.rows, key_tile.columns)
            else:
                partial, slot_rows = grad.new_empty((self.tokens, width), dtype=torch.float32), whole.columns
            slots += _larger(self.tokens, self.key_tokens) // slot_rows
        grads = torch.empty_like(self.projected), None if self.context is None else torch.empty_like(self.context)
        sums = grad.new_empty((1, slots, 3 * width), dtype=torch.float32) if bias else None
        reads = (out, grad, log_sums)
        rest = (sums, keep if self.threshold else None, self.keep_scale, short, slot_rows, slots)
        self._launch(
            attention_key_gradient_kernel, sequences + 1, whole, *reads, None, *grads, partial, *rest, WHOLE=True
        )
        if long and key_tile:
            deltas, blocks = torch.empty_like(log_sums), sequences * _blocks(self.q_longest, query_tile.rows)
            self._launch(attention_query_gradient_kernel, blocks, query_tile, *reads, deltas, grads[0], *rest)
            blocks = sequences * _blocks(self.k_longest, key_tile.columns)
            self._launch(
                attention_key_gradient_kernel, blocks, key_tile, *reads, deltas, *grads, None, *rest, WHOLE=False
            )
        return *grads, sums
