"""Tile sizes and launches for attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.backend import ceil_div, dot_precision, launch, power_of_two
from fastbert_kernels.sequences import Sequences
from fastbert_kernels.varlen_attention import backward_kernels, forward_kernels
from fastbert_kernels.varlen_attention.tiles import PADDING

MAX_HEAD_SIZE = 128


class Tile(NamedTuple):
    QUERIES: int
    KEYS: int
    num_warps: int
    num_stages: int


class Tiles(NamedTuple):
    forward: Tile
    short_backward: Tile
    query_backward: Tile
    key_backward: Tile


# By bytes an element and padded head size. Every entry fits the 99 KB of shared memory of consumer cards.
TILES = {
    (2, 64): Tiles(Tile(64, 64, 4, 3), Tile(32, 128, 8, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    (2, 128): Tiles(Tile(64, 64, 4, 2), Tile(32, 64, 8, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    (4, 64): Tiles(Tile(32, 32, 8, 2), Tile(16, 32, 8, 1), Tile(32, 32, 8, 1), Tile(16, 32, 8, 1)),
    (4, 128): Tiles(Tile(32, 32, 8, 1), Tile(16, 32, 8, 1), Tile(32, 32, 8, 1), Tile(16, 32, 8, 1)),
}


def split(projected: Tensor, context: Tensor | None) -> tuple[Tensor, ...]:
    """Q, K and V from [tokens, 3, heads, dim], or from [queries, 1, heads, dim] and [keys, 2, heads, dim]."""
    return projected.unbind(1) + (() if context is None else context.unbind(1))


class Attention:
    """The launches for one layout of queries and keys. All tensors are contiguous."""

    def __init__(
        self, projected: Tensor, context: Tensor | None, queries: Sequences, keys: Sequences, rate: float
    ) -> None:
        self.projected, self.context, self.rate = projected, context, rate
        self.qkv = q, k, _ = split(projected, context)
        self.tokens, self.heads, dim = q.shape
        if dim > MAX_HEAD_SIZE:
            raise ValueError(f"the attention kernel takes heads of up to {MAX_HEAD_SIZE} values, not {dim}")
        self.tiles = TILES[q.element_size(), max(64, power_of_two(dim))]
        self.sequences, self.q_longest, self.k_longest = queries.count, queries.max_seqlen, keys.max_seqlen
        # Whole tiles of up to 128 keys, so that reading a tile's mask needs no bounds check.
        self.words = ceil_div(self.k_longest, 128) * 4
        self.key_tokens = k.shape[0]
        sizes = (self.sequences, self.tokens, self.key_tokens, self.q_longest, self.k_longest, self.words)
        self.layout = (queries.cu_seqlens, keys.cu_seqlens, *sizes)
        q_parts, k_parts = (3, 3) if context is None else (1, 2)
        self.constants = {
            "Q_STRIDE": q_parts * self.heads * dim,
            "K_STRIDE": k_parts * self.heads * dim,
            "HEADS": self.heads,
            "DIM": dim,
            "PRECISION": dot_precision(q.dtype),
        }

    def _grid(self, longest: int, block: int, slack: bool) -> tuple[int]:
        return ((self.sequences + slack) * self.heads * ceil_div(torch.sym_max(longest, 1), block),)

    def _launch(self, kernel: Any, grid: tuple[int], tile: Tile, *arguments: Any, **options: Any) -> None:
        launch(kernel, grid, *self.qkv, *arguments, *self.layout, **self.constants, **tile._asdict(), **options)

    def _dropout(self, keep: Tensor) -> tuple[Tensor | None, float]:
        return keep if dropout.threshold(self.rate) else None, dropout.keep_scale(self.rate)

    def forward(self, seed: Tensor | None) -> list[Tensor]:
        """The output, each row's log2 of its softmax sum, and the dropout mask."""
        q, threshold, tile = self.qkv[0], dropout.threshold(self.rate), self.tiles.forward
        out = q.new_empty(q.shape)
        rows = (self.tokens // PADDING.value + self.sequences) * PADDING.value
        log_sums = q.new_empty((self.heads, rows), dtype=torch.float32)
        keep = q.new_empty((self.heads, self.words if threshold else 0, rows), dtype=torch.int32)
        if threshold:
            grid, kernel = self._grid(self.q_longest, 128, slack=False), forward_kernels.attention_mask_kernel
            launch(kernel, grid, keep, seed, *self.layout, HEADS=self.heads, QUERIES=128, THRESHOLD=threshold)
        grid = self._grid(self.q_longest, tile.QUERIES, slack=True)
        self._launch(forward_kernels.attention_forward_kernel, grid, tile, out, log_sums, *self._dropout(keep))
        return [out, log_sums, keep]

    def new_bias_sums(self) -> Tensor:
        slots = torch.sym_max(self.tokens, self.key_tokens) // backward_kernels.SLOT_ROWS.value + self.sequences
        return self.projected.new_zeros((1, slots, 3 * self.heads * self.qkv[0].shape[2]), dtype=torch.float32)

    def backward(
        self, grad: Tensor, out: Tensor, log_sums: Tensor, keep: Tensor, bias_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of `projected` and `context`, written in their own layout."""
        grad_projected = torch.empty_like(self.projected)
        grad_context = None if self.context is None else torch.empty_like(self.context)
        grads = split(grad_projected, grad_context)
        _, short_tile, query_tile, key_tile = self.tiles
        reads = (out, grad, log_sums, torch.empty_like(log_sums))
        rest = (bias_sums, *self._dropout(keep), short_tile.KEYS)
        key_kernel = backward_kernels.attention_key_gradient_kernel
        self._launch(key_kernel, self._grid(1, 1, slack=True), short_tile, *reads, *grads, *rest, SHORT=True)
        if self.k_longest > short_tile.KEYS:
            grid = self._grid(self.q_longest, query_tile.QUERIES, slack=False)
            self._launch(backward_kernels.attention_query_gradient_kernel, grid, query_tile, *reads, grads[0], *rest)
            grid = self._grid(self.k_longest, key_tile.KEYS, slack=False)
            self._launch(key_kernel, grid, key_tile, *reads, *grads, *rest, SHORT=False)
        return grad_projected, grad_context
