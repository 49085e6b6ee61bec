"""The launches for attention. All layers of a pass have one layout, so grids and options are worked out once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.backend import ceil_div, dot_precision
from fastbert_kernels.launch import is_traced, launch
from fastbert_kernels.sequences import AttentionLayout
from fastbert_kernels.tuning import Tile, card, chosen, per_choice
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


class Launch(NamedTuple):
    grid: tuple[int]
    options: dict[str, Any]


class Geometry(NamedTuple):
    out_shape: tuple[int, ...]
    log_sums_shape: tuple[int, int]
    keep_shape: tuple[int, int, int]
    bias_sums_shape: tuple[int, int, int]
    sizes: tuple[int, ...]
    """The last arguments of every kernel."""
    keep_scale: float
    backward_sizes: tuple[int, int, int]
    """The most keys that the whole-sequence kernel takes, the rows of a slot of bias sums, and the slots."""
    carries: bool
    """Whether that kernel takes several blocks of keys, and so needs room for the queries' gradient in fp32."""
    mask: Launch | None
    forward: Launch
    whole: Launch
    long: tuple[Launch, Launch] | None
    """For the queries' gradient and the keys'."""


@per_choice
def _geometry(
    shape: tuple[int, ...], context_rows: int | None, heads: int | None, sequences: int, q_longest: int,
    k_longest: int, rate: float, dtype: torch.dtype, device: torch.device, precision: str,
) -> Geometry:  # fmt: skip
    (q_parts, k_parts), tokens = (3, 3) if context_rows is None else (1, 2), shape[0]
    flat, key_tokens = heads is not None, tokens if context_rows is None else context_rows
    heads, dim = map(int, shape[2:] if heads is None else (heads, shape[1] // (q_parts * heads)))
    if dim > MAX_HEAD_SIZE:
        raise ValueError(f"the attention kernel takes heads of up to {MAX_HEAD_SIZE} values, not {dim}")
    problem = (dtype, (dim, isinstance(k_longest, int) and k_longest > MOST_KEYS), sequences * heads, device)
    forward_tile = chosen("attention forward", *problem)
    whole_tile, query_tile, key_tile = chosen("attention backward", *problem)
    if precision == "ieee" and dim <= 64 and not torch.version.hip:
        # Triton's plain fp32 product reads a transposed tile from one bank of shared memory. Three TF32 products are
        # as exact, and PyTorch's fused attention takes them too. Wider heads leave them too few registers.
        precision = "tf32x3"
    width = heads * dim
    constants = {"Q_STRIDE": q_parts * width, "K_STRIDE": k_parts * width, "HEADS": heads, "DIM": dim}

    def grid(count: int, longest: int, block: int) -> tuple[int]:
        return (count * heads * ceil_div(torch.sym_max(longest, 1), block),)

    def options(tile: Tile, **form: bool) -> dict[str, Any]:
        return {**constants, "PRECISION": precision, **tile.options("QUERIES", "KEYS"), **form}

    long, short, slot_rows, slots = None, UNLIMITED, UNLIMITED, sequences
    if several_blocks := not whole_tile or bool(k_longest > whole_tile.columns):
        slot_rows = min(query_tile.rows, key_tile.columns) if key_tile else whole_tile.columns
        slots += torch.sym_max(tokens, key_tokens) // slot_rows
        if key_tile:
            short = whole_tile.columns if whole_tile else -1
            long = (
                Launch(grid(sequences, q_longest, query_tile.rows), options(query_tile)),
                Launch(grid(sequences, k_longest, key_tile.columns), options(key_tile, WHOLE=False, IDLE=False)),
            )
    threshold, keep_scale = dropout.kernel_constants(rate)
    mask = Launch(grid(sequences, q_longest, 128), {"HEADS": heads, "QUERIES": 128, "THRESHOLD": threshold})
    # Whole tiles of keys and of rows, so that reading a tile's mask needs no bounds check.
    words, rows = (
        ceil_div(k_longest, MOST_KEYS) * (MOST_KEYS // 32),
        (tokens // PADDING.value + sequences) * PADDING.value,
    )
    # See `load_tile_again`. In fp32, and on Hopper with wider heads, a second load would only add traffic.
    reloads = dtype.itemsize == 2 and (card(device).capability != 90 or dim <= 32)
    whole_options = options(whole_tile or key_tile, WHOLE=True, IDLE=not whole_tile, RELOAD=reloads)
    return Geometry(
        out_shape=(tokens, width) if flat else (tokens, heads, dim),
        log_sums_shape=(heads, rows),
        keep_shape=(heads, words, rows),
        bias_sums_shape=(1, slots, 3 * width),
        sizes=(sequences, tokens, key_tokens, q_longest, k_longest, words),
        keep_scale=keep_scale,
        backward_sizes=(short, slot_rows, slots),
        carries=several_blocks and not key_tile,
        mask=mask if threshold else None,
        # These two count the slack rows as one more sequence, which they clear.
        forward=Launch(grid(sequences + 1, q_longest, forward_tile.rows), options(forward_tile)),
        whole=Launch(grid(sequences + 1, 1, 1), whole_options),
        long=long,
    )


class Attention:
    """The launches for one layout of queries and keys, by the candidates now in force. All tensors are contiguous.

    `projected` is [tokens, 3, heads, dim]. With a `context` [keys, 2, heads, dim] it is [queries, 1, heads, dim].
    If `heads` is given, those and the output are flat rows instead, as matmuls give and take them.
    """

    def __init__(
        self, projected: Tensor, context: Tensor | None, layout: AttentionLayout, rate: float, heads: int | None = None
    ) -> None:
        (cu_queries, q_longest), (cu_keys, k_longest), dtype = layout.queries, layout.keys, projected.dtype
        # Symbolic sizes cannot be a cache's keys.
        self.geometry = geometry = (_geometry.__wrapped__ if is_traced(projected) else _geometry)(
            projected.shape, None if context is None else context.shape[0], heads, cu_queries.shape[0] - 1,
            q_longest, k_longest, rate, dtype, projected.device, dot_precision(dtype),
        )  # fmt: skip
        self.projected, self.context, self.sizes = projected, context, (cu_queries, cu_keys, *geometry.sizes)

    def forward(self, seed: Tensor | None, training: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, each row's log2 of its softmax sum if `training`, and the mask if anything is dropped."""
        geometry, projected = self.geometry, self.projected
        out, keep = projected.new_empty(*geometry.out_shape), None
        log_sums = projected.new_empty(*geometry.log_sums_shape, dtype=torch.float32) if training else None
        if geometry.mask:
            keep = projected.new_empty(*geometry.keep_shape, dtype=torch.int32)
            launch(attention_mask_kernel, geometry.mask.grid, keep, seed, *self.sizes, **geometry.mask.options)
        (grid, options), rest = geometry.forward, (out, log_sums, keep, geometry.keep_scale, *self.sizes)
        launch(attention_forward_kernel, grid, projected, self.context, *rest, **options)
        return out, log_sums, keep

    def backward(
        self, grad: Tensor, out: Tensor, log_sums: Tensor, keep: Tensor | None, bias: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of `projected` and `context`, and with `bias` partial column sums [1, slots, 3 * width]."""
        geometry, projected, context = self.geometry, self.projected, self.context
        grads = torch.empty_like(projected), None if context is None else torch.empty_like(context)
        sums = grad.new_empty(*geometry.bias_sums_shape, dtype=torch.float32) if bias else None
        partial = grad.new_empty(*geometry.out_shape, dtype=torch.float32) if geometry.carries else None
        reads = (projected, context, out, grad, log_sums)
        rest = (sums, keep if geometry.mask else None, geometry.keep_scale, *geometry.backward_sizes, *self.sizes)
        launch(
            attention_key_gradient_kernel,
            geometry.whole.grid,
            *reads,
            None,
            *grads,
            partial,
            *rest,
            **geometry.whole.options,
        )
        if geometry.long:
            deltas, (queries, keys) = torch.empty_like(log_sums), geometry.long
            launch(attention_query_gradient_kernel, queries.grid, *reads, deltas, grads[0], *rest, **queries.options)
            launch(attention_key_gradient_kernel, keys.grid, *reads, deltas, *grads, None, *rest, **keys.options)
        return *grads, sums
