"""Counts the bytes that a forward pass on a GPU saves for backward. The tensors are fake, so it needs no GPU."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode

from benchmarks.batches import draw_examples, new_model, padded
from benchmarks.parts import Row
from benchmarks.workloads import Workload
from fastbert.model.flat import flatten_model
from fastbert.tasks import pretraining


def saved_bytes(forward: Callable[[], object], weights: Sequence[Tensor]) -> int:
    """Each storage counts once, whole, however many views of it are saved. The weights do not count."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    owned = {id(weight.untyped_storage()) for weight in weights}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in owned)


def _flash(q: Tensor, k: Tensor, v: Tensor, *_: Any, dropout_p: float = 0.0, **__: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p)[0]


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """With no GPU, torch.autocast turns itself off and SDPA cannot pick a kernel. Its most frugal one is assumed."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        with mock.patch.object(F, "scaled_dot_product_attention", _flash):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda", requires_grad=tensor.requires_grad)


def count(workload: Workload, system: str) -> int:
    examples = draw_examples(workload, 0)
    batch, inputs = pretraining.to_batch(examples), padded(examples)
    # FlashAttention takes no mask, and what it saves depends on the padded shape alone.
    inputs.pop("attention_mask", None)
    with torch.device("meta"):
        model = new_model(workload).to(torch.bfloat16 if system == "fastbert" else torch.float32)
        model = flatten_model(model, ranks=1) if system == "fastbert" else model
    with FakeTensorMode():
        fakes = {name: _fake(x) for name, x in [*model.named_parameters(), *model.named_buffers()]}
        call, weights = partial(torch.func.functional_call, model, fakes), list(fakes.values())
        if system == "fastbert":
            with mock.patch.dict(os.environ, FASTBERT_BACKEND="triton"):
                return saved_bytes(lambda: call((pretraining.loss_sums, batch.map(_fake))), weights)
        with _as_on_a_gpu():
            return saved_bytes(lambda: call((), {name: _fake(x) for name, x in inputs.items()}), weights)


def rows(workloads: Sequence[str]) -> Iterator[Row]:
    for name in workloads:
        for system in ("fastbert", "eager"):
            yield {"workload": name, "system": system, "saved_bytes": count(Workload.named(name), system)}
