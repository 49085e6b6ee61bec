"""BERT's embeddings as one operator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastbert_kernels import dropout
from fastbert_kernels.autograd import backward_follows, differentiable
from fastbert_kernels.backend import ceil_div, readable_on_host, use_triton
from fastbert_kernels.embedding import kernels, reference
from fastbert_kernels.launch import launch
from fastbert_kernels.layer_norm import launch as layer_norm
from fastbert_kernels.layer_norm.op import check_vectors

SUM_TILE = {"COLUMNS": 256, "ROWS": 8, "CHUNK": 64, "num_warps": 2}


def _forward(
    words: Tensor, positions: Tensor, types: Tensor, word_ids: Tensor, position_ids: Tensor, type_ids: Tensor | None,
    weight: Tensor, bias: Tensor, padding_id: int, padding_position: int, eps: float, rate: float, seed: Tensor | None,
    training: bool,
) -> list[Tensor]:  # fmt: skip
    count, tile = word_ids.shape[0], layer_norm.row_tile(words.shape[1])
    out = words.new_empty((count, words.shape[1]))
    saved = layer_norm.new_saved(out, count, training)
    keys = word_ids.new_empty((2 if type_ids is None else 3) * count, dtype=torch.int32)
    inputs = (words, positions, types, word_ids, position_ids, type_ids, weight, bias)
    outputs = (out, *(saved if training else (None, None)), keys)
    sizes = (count, words.shape[0], positions.shape[0], types.shape[0], padding_id, padding_position, eps)
    arguments = (*inputs, *outputs, *sizes, *layer_norm.dropout_arguments(rate, seed))
    launch(kernels.embedding_forward_kernel, (ceil_div(count, tile["ROWS"]),), *arguments, **tile)
    return [out, *saved, keys]


def _backward(
    grad: Tensor, words: Tensor, positions: Tensor, types: Tensor, weight: Tensor, rate: float, seed: Tensor | None,
    normalized: Tensor, inverse_std: Tensor, keys: Tensor,
) -> list[Tensor]:  # fmt: skip
    grad, grad_weight, grad_bias, _ = layer_norm.backward(grad, normalized, inverse_std, weight, rate, seed, None)
    (count, width), rows = grad.shape, words.shape[0] + positions.shape[0] + types.shape[0]
    keys, order = keys.sort(stable=True)
    run_starts = torch.searchsorted(keys, torch.arange(rows + 1, dtype=keys.dtype, device=keys.device), out_int32=True)
    chunks, across = keys.shape[0] // SUM_TILE["CHUNK"], ceil_div(width, SUM_TILE["COLUMNS"])
    chunk_sums, tile = grad.new_empty((chunks, width), dtype=torch.float32), {"WIDTH": width, **SUM_TILE}
    launch(kernels.embedding_chunk_sums_kernel, (chunks, across), grad, keys, order, chunk_sums, count, **tile)
    tables = [torch.empty_like(table) for table in (words, positions, types)]
    arguments = (grad, run_starts, order, chunk_sums, *tables, count, words.shape[0], positions.shape[0])
    launch(kernels.embedding_table_gradient_kernel, (rows, across), *arguments, **tile)
    return [*tables, grad_weight, grad_bias]


_embed_layer_norm = differentiable(
    "embed_layer_norm",
    _forward,
    _backward,
    outputs=("out", "normalized", "inverse_std", "keys"),
    gradients=("words", "positions", "types", "weight", "bias"),
)


def embed_layer_norm(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    *,
    padding_idx: int | None = None,
    position_padding_idx: int | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-12,
) -> Tensor:
    """dropout(norm(word + position + segment)). `ids` [tokens] and `tables` come in that order.

    Segments may be left out. The word table's row `padding_idx` gets no gradient, as in nn.Embedding, and neither does
    the position table's row `position_padding_idx`.
    """
    check_vectors(tables[0].shape[1], weight=weight, bias=bias)
    if not 2 <= len(ids) == len(tables) <= 3:
        raise ValueError(f"there must be 2 or 3 tables, with ids for each, not {len(tables)} with {len(ids)}")
    for kind, index, table in zip(("token", "position", "segment"), ids, tables, strict=False):
        if index.shape != ids[0].shape[:1] or index.is_floating_point() or table.shape[1:] != weight.shape:
            raise ValueError(f"{kind} ids must be integers [tokens], and their table [rows, {len(weight)}]")
        for extreme in index.aminmax() if readable_on_host(index) and index.numel() else ():
            if not 0 <= int(extreme) < table.shape[0]:
                raise IndexError(f"{kind} id {int(extreme)} is outside the table of {len(table)}")
    if not use_triton(tables[0]):
        frozen = {"padding_idx": padding_idx, "position_padding_idx": position_padding_idx}
        return reference.embed_layer_norm(ids, tables, weight, bias, **frozen, dropout_p=dropout_p, eps=eps, keep=None)
    seed, training = dropout.draw_seed(weight.device, dropout_p), backward_follows(*tables, weight, bias)
    frozen_rows = [-1 if row is None else row for row in (padding_idx, position_padding_idx)]
    lookups = (*tables, *ids) if len(ids) == 3 else (*tables, tables[1].new_empty((0, len(weight))), *ids, None)
    return _embed_layer_norm(*lookups, weight, bias, *frozen_rows, eps, dropout_p, seed, training)
