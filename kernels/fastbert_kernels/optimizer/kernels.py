"""AdamW and LAMB on a shard of flat parameters. `Factors` is described in shard.py."""

from fastbert_kernels.language import tl, triton
from fastbert_kernels.optimizer import shard

ALIGNMENT = tl.constexpr(shard.ALIGNMENT)
CHUNK = tl.constexpr(shard.CHUNK)


@triton.jit(do_not_specialize=["units"])
def square_sums_kernel(Grad, Sums, units, BLOCK: tl.constexpr):
    """The size comes in units of ALIGNMENT, which tells the compiler that loads may be 16 bytes wide."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(Grad + at, mask=at < units.to(tl.int64) * ALIGNMENT, other=0.0).to(tl.float32)
    tl.store(Sums + tl.program_id(0), tl.sum(grad * grad))


@triton.jit
def update_kernel(
    Master, Mean, Variance, Weights, Grad, Chunks, Factors, Ratios, ChunkNorms,
    mean_rate, variance_rate, eps, weight_decay,
):  # fmt: skip
    """With Grad the moments advance. With ChunkNorms the update is measured, and otherwise it is applied."""
    if tl.load(Factors) == 0:
        return
    Chunks += 4 * tl.program_id(0)
    start, end, decays = tl.load(Chunks), tl.load(Chunks + 1), tl.load(Chunks + 3) != 0
    offsets = tl.arange(0, CHUNK)
    at, inside = start.to(tl.int64) * ALIGNMENT + offsets, offsets < (end - start) * ALIGNMENT
    master = tl.load(Master + at, mask=inside, other=0.0)
    mean = tl.load(Mean + at, mask=inside, other=0.0)
    variance = tl.load(Variance + at, mask=inside, other=0.0)
    if Grad is not None:
        grad = tl.load(Grad + at, mask=inside, other=0.0).to(tl.float32) * tl.load(Factors + 1)
        mean += mean_rate * (grad - mean)
        variance += variance_rate * (grad * grad - variance)
        tl.store(Mean + at, mean, mask=inside)
        tl.store(Variance + at, variance, mask=inside)

    update = mean * tl.load(Factors + 2) / (tl.sqrt(variance * tl.load(Factors + 3)) + eps)
    update += tl.where(decays, weight_decay, 0.0) * master
    if ChunkNorms is not None:
        tl.store(ChunkNorms + tl.program_id(0), tl.sum(master * master))
        tl.store(ChunkNorms + tl.num_programs(0) + tl.program_id(0), tl.sum(update * update))
    else:
        if Ratios is not None:
            update *= tl.load(Ratios + tl.load(Chunks + 2), mask=decays, other=1.0)
        master -= tl.load(Factors + 4) * update
        tl.store(Master + at, master, mask=inside)
        tl.store(Weights + at, master, mask=inside)


@triton.jit(do_not_specialize=["chunks", "tensors"])
def tensor_norms_kernel(ChunkNorms, PieceChunks, Norms, chunks, tensors, BLOCK: tl.constexpr):
    """Gathers each piece's chunks into Norms [2, tensors]. A tensor has at most one piece on a rank."""
    PieceChunks += 3 * tl.program_id(0)
    kind, end = tl.program_id(1), tl.load(PieceChunks + 2)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(tl.load(PieceChunks + 1), end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        total += tl.load(ChunkNorms + kind * chunks + at, mask=at < end, other=0.0)
    tl.store(Norms + kind * tensors + tl.load(PieceChunks), tl.sum(total))
