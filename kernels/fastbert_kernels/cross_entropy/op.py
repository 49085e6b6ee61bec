"""The masked-LM softmax: decoder, softmax and cross-entropy, a chunk of rows at a time."""

import torch
from torch import Tensor

from fastbert_kernels.autograd import differentiable
from fastbert_kernels.backend import ceil_div, compute_dtype, launch, readable_on_host, use_triton
from fastbert_kernels.cross_entropy import kernels, reference
from fastbert_kernels.sums import add_product, column_sums

# cuBLAS is far slower on sizes that are not multiples of 8, and 30,522 is not.
VOCABULARY_MULTIPLE = 64
ROWS_PER_SUM = 32


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = reference.chunk_rows(weight)
    return [slice(first, first + rows) for first in range(0, max(hidden.shape[0], 1), rows)]


def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int, vocabulary: int
) -> list[Tensor]:
    """Only the last chunk's logits are kept; backward computes the others again."""
    losses = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    log_sums = hidden.new_empty((hidden.shape[0], 2), dtype=torch.float32)
    for rows in _chunks(hidden, weight):
        logits = hidden[rows] @ weight.T
        tensors = (logits, bias, labels[rows], losses[rows], log_sums[rows])
        sizes = (ignore_index, vocabulary, weight.shape[0])
        launch(kernels.cross_entropy_forward_kernel, (logits.shape[0],), *tensors, *sizes, COLUMNS=4096)
    return [losses, log_sums, logits]


def _backward(
    grad: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int,
    vocabulary: int, log_sums: Tensor, last_logits: Tensor,
) -> list[Tensor]:  # fmt: skip
    chunks, padded = _chunks(hidden, weight), weight.shape[0]
    several = len(chunks) > 1
    grad_hidden = torch.empty_like(hidden)
    if several:
        grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        grad_bias = weight.new_zeros(padded, dtype=torch.float32)
    for rows in chunks:
        kept = rows is chunks[-1]
        logits = last_logits if kept else hidden[rows] @ weight.T
        # The kept logits stay as they are, for a second backward.
        grad_logits = torch.empty_like(logits) if kept else logits
        count, groups = logits.shape[0], ceil_div(logits.shape[0], ROWS_PER_SUM)
        partials = weight.new_empty((1, groups, padded), dtype=torch.float32)
        tensors = (logits, bias, labels[rows], log_sums[rows], grad[rows], grad_logits, partials)
        sizes = (count, ignore_index, vocabulary, padded)
        tile = {"COLUMNS": 2048, "GROUP": ROWS_PER_SUM}
        launch(kernels.cross_entropy_backward_kernel, (ceil_div(padded, 2048), groups), *tensors, *sizes, **tile)
        torch.mm(grad_logits, weight, out=grad_hidden[rows])
        if several:
            add_product(grad_weight, grad_logits.T, hidden[rows])
            grad_bias += column_sums(partials, torch.float32)[0]
        else:
            grad_weight = grad_logits.T @ hidden
            (grad_bias,) = column_sums(partials, weight.dtype if bias is None else bias.dtype)
    return [grad_hidden, grad_weight, grad_bias]


_row_losses = differentiable(
    "linear_cross_entropy",
    _forward,
    _backward,
    outputs=("losses", "log_sums", "last_logits"),
    gradients=("hidden", "weight", "bias"),
)


class _PadRows(torch.autograd.Function):
    """Zero rows up to a round vocabulary. F.pad would first fill the whole result, and copy its gradient."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, table: Tensor) -> Tensor:
        ctx.rows = table.shape[0]  # type: ignore[attr-defined]
        return torch.cat([table, table.new_zeros((-table.shape[0] % VOCABULARY_MULTIPLE, *table.shape[1:]))])

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad[: ctx.rows]  # type: ignore[attr-defined]


def _kernel_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int) -> Tensor:
    dtype = compute_dtype(hidden)
    padded = (_PadRows.apply(weight.to(dtype)), None if bias is None else _PadRows.apply(bias))
    return _row_losses(hidden.to(dtype), *padded, labels, ignore_index, weight.shape[0])


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int) -> None:
    if weight.shape[1:] != hidden.shape[-1:] or labels.shape != hidden.shape[:-1]:
        shapes = f"hidden {list(hidden.shape)}, weight {list(weight.shape)} and labels {list(labels.shape)}"
        raise ValueError(f"{shapes} must be [..., width], [vocabulary, width] and [...]")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{len(weight)}], not {list(bias.shape)}")
    if labels.is_floating_point():
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if readable_on_host(labels):
        wrong = labels[(labels != ignore_index) & ((labels < 0) | (labels >= len(weight)))]
        if len(wrong):
            raise IndexError(f"label {int(wrong[0])} is outside the vocabulary of {len(weight)}")


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    select_rows: bool = True,
) -> Tensor:
    """cross_entropy(hidden @ weight.T + bias, labels) in fp32, with no full logits. No labels give a loss of 0.

    Finding the labelled rows waits for the GPU once. A caller that has picked them already passes
    `select_rows=False`; ignored rows are then still ignored, but cost their share of the matmuls.
    """
    _check(hidden, weight, bias, labels, ignore_index)
    row_losses = _kernel_losses if use_triton(hidden) else reference.row_losses
    rows, targets = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1).long()
    if select_rows and not hidden.is_meta and not torch.compiler.is_compiling():
        (chosen,) = (targets != ignore_index).nonzero(as_tuple=True)
        found = row_losses(rows.index_select(0, chosen), weight, bias, targets[chosen], ignore_index)
        losses = found.new_zeros(len(rows)).index_copy(0, chosen, found)
    else:
        losses = row_losses(rows, weight, bias, targets, ignore_index)
    return reference.reduce(losses, labels, ignore_index, reduction)
