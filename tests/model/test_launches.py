"""BERT-base on meta tensors, which hold no values: any wait for the device would raise."""

from collections import Counter
from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertForPreTraining

from fastbert.model.loading import sized_config
from fastbert.tasks.pretraining import loss_sums
from fastbert.train.flat import FlatModel
from tests.pretraining import RandomSource


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # A layer's calls skip autograd, which would take `to` and `contiguous` apart and so show their copies.
        with self:
            if (result := function.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        name = function.__name__.split(".")[0]
        if not function.is_view and "empty" not in name and name != "_unsafe_view":
            self.counts[name] += 1
        return function(*args, **kwargs or {})

    def kernel(self, kernel, grid):
        return lambda *_, **__: self.counts.update([kernel.fn.__name__])


@pytest.mark.parametrize("longest", [128, 512])
def test_forward_and_backward_take_at_most_360_launches_and_no_sync(monkeypatch, longest):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    with torch.device("meta"):
        model = FlatModel(BertForPreTraining(sized_config("base")), ranks=1).bfloat16()
    for unit in model.units:
        unit.write_gradients_to(torch.empty_like(unit.flat), False, lambda: None)
    batch = RandomSource(longest, 30_522).batch(range(32)).to(torch.device("meta"))
    launches = Launches()
    with launches, mock.patch.object(triton.KernelInterface, "__getitem__", lambda *call: launches.kernel(*call)):
        model(loss_sums, batch).sum().backward()
    counts = launches.counts
    assert counts["attention_forward_kernel"] == 12 and counts.total() <= 360, counts
    assert counts["column_sums_kernel"] == 12 + 2
    # Nothing in a layer: what remains belongs to the heads and to the tied embedding's gradient.
    assert all(counts[name] < 12 for name in ("add", "add_", "copy_", "clone", "_to_copy", "sum")), counts
