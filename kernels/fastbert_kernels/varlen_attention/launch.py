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


class Attention:
    """The launches for one layout of queries and keys. All tensors are contiguous.

    `projected` is [tokens, 3, heads, dim]. With a `context` [keys, 2, heads, dim] it is [queries, 1, heads, dim].
    If `heads` is given, those and the output are flat rows instead, as matmuls give and take them.
    """

    def __init__(
        self, projected: Tensor, context: Tensor | None, queries: Sequences, keys: Sequences, rate: float,
        heads: int | None = None,
    ) -> None:  # fmt: skip
        q_parts, k_parts = (3, 3) if context is None else (1, 2)
        if heads is None:
            tokens, _, heads, dim = projected.shape
            self.out_shape: tuple[int, ...] = (tokens, heads, dim)
        else:
            tokens, width = projected.shape
            self.out_shape, dim = (tokens, width // q_parts), width // q_parts // heads
        if dim > MAX_HEAD_SIZE:
            raise ValueError(f"the attention kernel takes heads of up to {MAX_HEAD_SIZE} values, not {dim}")
        self.projected, self.context, self.rate = projected, context, rate
        self.tokens, self.heads, self.dim = tokens, heads, dim
        self.tiles = TILES[projected.element_size(), max(64, power_of_two(dim))]
        self.sequences, self.q_longest, self.k_longest = queries.count, queries.max_seqlen, keys.max_seqlen
        # Whole tiles of up to 128 keys, so that reading a tile's mask needs no bounds check.
        self.words = ceil_div(self.k_longest, 128) * 4
        self.key_tokens = tokens if context is None else context.shape[0]
        sizes = (self.sequences, tokens, self.key_tokens, self.q_longest, self.k_longest, self.words)
        self.layout = (queries.cu_seqlens, keys.cu_seqlens, *sizes)
        self.constants = {
            "Q_STRIDE": q_parts * heads * dim,
            "K_STRIDE": k_parts * heads * dim,
            "HEADS": heads,
            "DIM": dim,
            "PRECISION": dot_precision(projected.dtype),
        }

    def _grid(self, longest: int, block: int, slack: bool) -> tuple[int]:
        return ((self.sequences + slack) * self.heads * ceil_div(torch.sym_max(longest, 1), block),)

    def _launch(self, kernel: Any, grid: tuple[int], tile: Tile, *arguments: Any, **options: Any) -> None:
        inputs = (self.projected, self.context)
        launch(kernel, grid, *inputs, *arguments, *self.layout, **self.constants, **tile._asdict(), **options)

    def forward(self, seed: Tensor | None, training: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, each row's log2 of its softmax sum if `training`, and the mask if anything is dropped."""
        new_empty, threshold, tile = self.projected.new_empty, dropout.threshold(self.rate), self.tiles.forward
        rows = (self.tokens // PADDING.value + self.sequences) * PADDING.value
        out, keep = new_empty(self.out_shape), None
        log_sums = new_empty((self.heads, rows), dtype=torch.float32) if training else None
        if threshold:
            keep = new_empty((self.heads, self.words, rows), dtype=torch.int32)
            grid, kernel = self._grid(self.q_longest, 128, slack=False), forward_kernels.attention_mask_kernel
            launch(kernel, grid, keep, seed, *self.layout, HEADS=self.heads, QUERIES=128, THRESHOLD=threshold)
        grid, scale = self._grid(self.q_longest, tile.QUERIES, slack=True), dropout.keep_scale(self.rate)
        self._launch(forward_kernels.attention_forward_kernel, grid, tile, out, log_sums, keep, scale)
        return out, log_sums, keep

    def backward(
        self, grad: Tensor, out: Tensor, log_sums: Tensor, keep: Tensor | None, bias: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of `projected` and `context`, and with `bias` partial column sums [1, slots, 3 * width]."""
        grad_projected = torch.empty_like(self.projected)
        grad_context = None if self.context is None else torch.empty_like(self.context)
        _, short_tile, query_tile, key_tile = self.tiles
        long = self.k_longest > short_tile.KEYS
        slot_rows = min(query_tile.QUERIES, key_tile.KEYS) if long else 1 << 30
        slots = torch.sym_max(self.tokens, self.key_tokens) // slot_rows + self.sequences
        sums = grad.new_empty((1, slots, 3 * self.heads * self.dim), dtype=torch.float32) if bias else None
        keep = keep if dropout.threshold(self.rate) else None
        rest = (sums, keep, dropout.keep_scale(self.rate), short_tile.KEYS, slot_rows, slots)
        reads, grads = (out, grad, log_sums), (grad_projected, grad_context)
        key_kernel = backward_kernels.attention_key_gradient_kernel
        self._launch(key_kernel, self._grid(1, 1, slack=True), short_tile, *reads, None, *grads, *rest, SHORT=True)
        if long:
            deltas, query_kernel = torch.empty_like(log_sums), backward_kernels.attention_query_gradient_kernel
            grid = self._grid(self.q_longest, query_tile.QUERIES, slack=False)
            self._launch(query_kernel, grid, query_tile, *reads, deltas, grad_projected, *rest)
            grid = self._grid(self.k_longest, key_tile.KEYS, slack=False)
            self._launch(key_kernel, grid, key_tile, *reads, deltas, *grads, *rest, SHORT=False)
        return grad_projected, grad_context, sums
