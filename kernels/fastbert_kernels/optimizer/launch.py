"""Launches for the optimizer. Each function has its twin in reference.py."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastbert_kernels.backend import ceil_div
from fastbert_kernels.launch import launch
from fastbert_kernels.optimizer import kernels
from fastbert_kernels.optimizer.shard import ALIGNMENT, Hyper, Shard


def square_sum(grads: Sequence[Tensor]) -> Tensor:
    block = 8192
    # Each launch's sums start on a 16-byte boundary, so that one compiled kernel serves all.
    sizes = [ceil_div(len(grad), 4 * block) * 4 for grad in grads]
    sums = grads[0].new_empty(sum(sizes), dtype=torch.float32)
    for grad, part in zip(grads, sums.split(sizes), strict=True):
        launch(kernels.square_sums_kernel, (len(part),), grad, part, len(grad) // ALIGNMENT, BLOCK=block, num_warps=8)
    return sums.sum()


def update(
    shard: Shard, state: Sequence[Tensor], grad: Tensor | None, factors: Tensor, hyper: Hyper,
    ratios: Tensor | None = None, norms: Tensor | None = None,
) -> None:  # fmt: skip
    chunks = len(shard.chunks)
    chunk_norms = None if norms is None else norms.new_zeros(2 * chunks)
    tensors = (*state, shard.weights, grad, shard.chunks, factors, ratios, chunk_norms)
    rates = (1 - hyper.beta1, 1 - hyper.beta2, hyper.eps, hyper.weight_decay)
    launch(kernels.update_kernel, (chunks,), *tensors, *map(float, rates), num_warps=8)
    if norms is not None and chunk_norms is not None:
        arguments = (chunk_norms, shard.piece_chunks, norms, chunks, norms.shape[1])
        launch(kernels.tensor_norms_kernel, (len(shard.pieces), 2), *arguments, BLOCK=1024)
