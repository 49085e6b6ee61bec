"""The masked-LM softmax: decoder, softmax and cross-entropy, a chunk of rows at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastbert_kernels.autograd import differentiable
from fastbert_kernels.backend import ceil_div, compute_dtype, readable_on_host, use_triton
from fastbert_kernels.cross_entropy import kernels, reference
from fastbert_kernels.launch import launch
from fastbert_kernels.sums import add_product, finish_sums

# cuBLAS is far slower on sizes that are not multiples of 8, and 30,522 is not.
VOCABULARY_MULTIPLE = 64
ROWS_PER_SUM = 32


def _chunks(rows: int, *tensors: Tensor) -> list[Sequence[Tensor]]:
    """The same rows of each tensor, a chunk at a time."""
    if tensors[0].shape[0] <= rows:
        return [tensors]
    return list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))


def _padded(table: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, with zero rows up to a round vocabulary. F.pad would first fill the whole result."""
    rows, *others = table.shape
    slack = -rows % VOCABULARY_MULTIPLE
    padded = table.new_empty((rows + slack, *others), dtype=dtype)
    real, padding = padded.split_with_sizes((rows, slack))
    real.copy_(table)
    padding.zero_()
    return padded


def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int, vocabulary: int,
    weight_dtype: torch.dtype, chunk: int,
) -> list[Any]:  # fmt: skip
    """Only the last chunk's logits are kept; backward computes the others again."""
    weight, bias = _padded(weight, hidden.dtype), None if bias is None else _padded(bias, bias.dtype)
    losses = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    log_sums = hidden.new_empty((hidden.shape[0], 2), dtype=torch.float32)
    for rows, *vectors in _chunks(chunk, hidden, labels, losses, log_sums):
        logits, sizes = linear(rows, weight), (ignore_index, vocabulary, weight.shape[0])
        launch(kernels.cross_entropy_forward_kernel, (logits.shape[0],), logits, bias, *vectors, *sizes, COLUMNS=4096)
    return [losses, log_sums, logits, weight, bias]


def _backward(
    grad: Tensor, hidden: Tensor, labels: Tensor, ignore_index: int, vocabulary: int, weight_dtype: torch.dtype,
    chunk: int, log_sums: Tensor, last_logits: Tensor, padded_weight: Tensor, padded_bias: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    # Under torch.compile an output that was None comes back empty.
    bias = padded_bias if padded_bias is not None and padded_bias.numel() else None
    grad_hidden, padded = torch.empty_like(hidden), padded_weight.shape[0]
    chunks = _chunks(chunk, hidden, grad_hidden, labels, log_sums, grad)
    if several := len(chunks) > 1:
        grad_weight = torch.empty_like(padded_weight, dtype=torch.float32)
        grad_bias = hidden.new_zeros(padded, dtype=torch.float32)
    else:
        grad_weight = torch.empty_like(padded_weight, dtype=weight_dtype)
        grad_bias = hidden.new_empty(padded, dtype=hidden.dtype if bias is None else bias.dtype)
    for number, (rows, grad_rows, *vectors) in enumerate(chunks):
        kept = number == len(chunks) - 1
        logits = last_logits if kept else linear(rows, padded_weight)
        # The kept logits stay as they are, for a second backward.
        grad_logits = torch.empty_like(logits) if kept else logits
        count, groups = logits.shape[0], ceil_div(logits.shape[0], ROWS_PER_SUM)
        partials = hidden.new_empty((1, groups, padded), dtype=torch.float32)
        tensors = (logits, bias, *vectors, grad_logits, partials)
        sizes = (count, ignore_index, vocabulary, padded)
        tile = {"COLUMNS": 2048, "GROUP": ROWS_PER_SUM}
        launch(kernels.cross_entropy_backward_kernel, (ceil_div(padded, 2048), groups), *tensors, *sizes, **tile)
        torch.mm(grad_logits, padded_weight, out=grad_rows)
        add_product(grad_weight, grad_logits.t(), rows, overwrite=number == 0)
        finish_sums([(partials, [grad_bias])], accumulate=several)
    return [grad_hidden, grad_weight[:vocabulary], grad_bias[:vocabulary]]


_row_losses = differentiable(
    "linear_cross_entropy",
    _forward,
    _backward,
    outputs=("losses", "log_sums", "last_logits", "padded_weight", "padded_bias"),
    gradients=("hidden", "weight", "bias"),
)


def kernel_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int, *, chunk: int = 0
) -> Tensor:
    """Each row's loss. `chunk` is the most rows whose logits exist at once."""
    rows, padded = (
        hidden.to(compute_dtype(hidden)),
        ceil_div(weight.shape[0], VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE,
    )
    return _row_losses(
        rows, weight, bias, labels, ignore_index, weight.shape[0], weight.dtype, chunk or reference.chunk_rows(padded)
    )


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
    row_losses: Any = kernel_losses if use_triton(hidden) else reference.row_losses
    rows, targets = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1).long()
    if select_rows and not hidden.is_meta and not torch.compiler.is_compiling():
        (chosen,) = (targets != ignore_index).nonzero(as_tuple=True)
        found = row_losses(rows.index_select(0, chosen), weight, bias, targets[chosen], ignore_index)
        losses = found.new_zeros(len(rows)).index_copy(0, chosen, found)
    else:
        losses = row_losses(rows, weight, bias, targets, ignore_index)
    return reference.reduce(losses, labels, ignore_index, reduction)
