"""Layers that repeat a tape against layers that work their launches out."""

import contextlib
import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastbert.model.batch import Rows
from fastbert.model.encoder import layer_outputs
from fastbert.train.flat import FlatModel
from fastbert_kernels import Sequences, tape
from fastbert_kernels.blocks import whole
from tests import DEVICE
from tests.kernels.compare import bounds, randn
from tests.pretraining import small_model

WAYS = [
    "autocast",
    "inference",
    "some keys",
    "unlike layers",
    "unlike sizes",
    "accumulating",
    "twice",
    "checkpointed",
    "fused matmul",
]


def run(way):
    model = small_model(dropout=0.1, num_hidden_layers=3, num_attention_heads=1, intermediate_size=48).to(DEVICE)
    layers, x, tensors = model.bert.encoder.layer, randn(7, 32).requires_grad_(), list(model.parameters())
    keys = Rows(bounds([1, 3]).long(), Sequences(bounds([2, 1]), 2)) if way == "some keys" else None

    def forward(model):
        return list(layer_outputs(model.bert, x, Sequences(bounds([4, 3]), 4), None, keys))[-1]

    if way == "unlike layers":
        # The first has one weight twice, the second a frozen one, and the third one that is not aligned.
        layers[0].attention.self.key.weight = layers[0].attention.self.query.weight
        layers[1].output.dense.weight.requires_grad_(False)
        layers[2].output.dense.bias.data = randn(33)[1:]
    if way == "unlike sizes":
        layers[1].intermediate.dense, layers[1].output.dense = (
            torch.nn.Linear(*sizes, device=DEVICE) for sizes in [(32, 64), (64, 32)]
        )
        tensors = list(model.parameters())
    model.bert.gradient_checkpointing = way == "checkpointed"
    if way == "fused matmul":
        model, x = model.half(), x.detach().half().requires_grad_()
    if way == "accumulating":
        flat = FlatModel(model, ranks=1)
        buffers = [torch.ones_like(unit.flat) for unit in flat.units[1:]]
        for unit, buffer in zip(flat.units[1:], buffers, strict=True):
            unit.write_gradients_to(buffer, True, lambda: None)
            unit.recompute = True
    contexts = {"autocast": torch.autocast(DEVICE.type, torch.bfloat16), "inference": torch.inference_mode()}
    with contexts.get(way, contextlib.nullcontext()):
        out = forward(model)
    for _ in range({"inference": 0, "twice": 2}.get(way, 1)):
        out.backward(randn(7, 32).to(out.dtype), retain_graph=True)
    return [out, x.grad, *(buffers if way == "accumulating" else [tensor.grad for tensor in tensors])]


@pytest.mark.parametrize("way", [*WAYS, pytest.param("some keys", marks=pytest.mark.gpu, id="kept kernels")])
def test_a_repeated_layer_gives_the_same_bits(way, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setenv("FASTBERT_MATMUL", "triton" if way == "fused matmul" else "cublas")
    plain, worked_out, forward = run(way), [], whole._forward
    monkeypatch.setattr(whole, "FEWEST_TAPED_LAYERS", 3)
    monkeypatch.setattr(whole, "_forward", lambda *arguments: worked_out.append(1) or forward(*arguments))
    torch.testing.assert_close(run(way), plain, rtol=0, atol=0)
    assert len(worked_out) == 1 + way.startswith("unlike")


def test_a_tape_frees_a_temporary_after_its_last_use():
    storages, freed = [], []

    def look(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(look, (x,), x)
        freed.extend(storage.expired() for storage in storages)
        storages.append(StorageWeakRef(x.untyped_storage()))

    def function(x):
        look(first := x + 1)
        look(second := first * 2)
        return second, None

    recorded = tape.Tape()
    recorded(function, torch.ones(2))
    storages.clear(), freed.clear()
    assert recorded(function, torch.zeros(2))[0].tolist() == [2, 2] and freed == [True]


@pytest.mark.parametrize("size", [4, tape.MOST_KEPT_BYTES // 4 + 1])
def test_only_a_small_temporary_that_no_output_views_serves_every_call(size):
    def function(x):
        doubled, tripled = torch.mul(x, 2, out=torch.empty_like(x)), torch.mul(x, 3, out=torch.empty_like(x))
        return doubled[:2] + 1, tripled.view(-1, 1)[:2]

    recorded = tape.Tape()
    results = [recorded(function, torch.full((size,), float(value))) for value in range(3)]
    assert [[part.flatten().tolist() for part in result] for result in results] == [
        [[2 * value + 1] * 2, [3 * value] * 2] for value in range(3)
    ]
    assert sum(torch.is_tensor(value) for value in recorded.slots) == (2 if size == 4 else 0)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_loss_that_is_kept_holds_no_temporary(frozen, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setattr(whole, "FEWEST_TAPED_LAYERS", 2)
    storages, keep = [], tape.Tape._keep_temporaries

    def watched(self, outputs):
        keep(self, outputs)
        storages.extend(StorageWeakRef(x.untyped_storage()) for made in self.small.values() for x in [made[min(made)]])

    monkeypatch.setattr(tape.Tape, "_keep_temporaries", watched)
    model = small_model(num_attention_heads=1).to(DEVICE)
    model.bert.encoder.layer[:frozen].requires_grad_(False)
    loss = list(layer_outputs(model.bert, randn(3, 32), Sequences(bounds([3]), 3)))[-1].sum()
    loss.backward()
    # The interpreter leaves its arguments in cycles.
    gc.collect()
    assert storages and all(storage.expired() for storage in storages)
