"""What a training script does to a model, with no other library."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fastbert.hf import padded
from fastbert.hf.places import find_places
from fastbert.model import encoder
from tests import DEVICE
from tests.hf.models import CLASSES, assert_same, batch, pair, results


def checkpointed(model, **options):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options)
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_dropout(backend, reentrant, monkeypatch):
    fused, inputs = pair(hidden_dropout_prob=0.2, num_hidden_layers=1)[1], batch()
    # The hook that checkpointing puts on the embeddings changes how their dropout is drawn.
    fused.bert.embeddings.dropout.p = 0.0
    runs, select = [], encoder._select_rows
    monkeypatch.setattr(encoder, "_select_rows", lambda *arguments: runs.append(1) or select(*arguments))

    def seeded(model):
        torch.manual_seed(1)
        return results(model, inputs)

    torch.testing.assert_close(seeded(fused), seeded(checkpointed(fused, use_reentrant=reentrant)))
    assert len(runs) == 3


@pytest.mark.parametrize("rate", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_dropout_is_on_in_training_alone(rate):
    (stock, fused), inputs = pair("BertModel", **{rate: 0.3}), batch("BertModel")
    assert not torch.equal(fused(**inputs).pooler_output, fused(**inputs).pooler_output)
    assert_same(stock.eval(), fused.eval(), inputs)


def test_frozen_layers(backend):
    models = pair()
    for model in models:
        for frozen in (model.bert.embeddings.position_embeddings, model.bert.encoder.layer[0]):
            frozen.requires_grad_(False)
        model.bert.encoder.layer[1].attention.self.key.requires_grad_(False)
    assert_same(*models, batch(mask="mixed"))


def test_resized_embeddings():
    models, inputs = pair("BertForMaskedLM"), batch("BertForMaskedLM")
    for model in models:
        torch.manual_seed(1)
        model.resize_token_embeddings(61, mean_resizing=False)
    inputs["input_ids"][0, 1] = inputs["labels"][0, 0] = 60
    assert_same(*models, inputs)


def test_replaced_children_are_called(backend):
    models = pair("BertForMaskedLM")
    for model in models:
        first, last = model.bert.encoder.layer
        first.attention.self.value = nn.Sequential(first.attention.self.value, nn.Tanh())
        first.output.LayerNorm = nn.RMSNorm(32, device=DEVICE)
        last.attention.output.dropout = nn.Identity()
        last.intermediate.dense.bias = None
        model.bert.embeddings.word_embeddings.scale_grad_by_freq = True
        model.cls.predictions.decoder = nn.Sequential(model.cls.predictions.decoder, nn.Tanh())
    assert_same(*models, batch("BertForMaskedLM", "mixed"))


@pytest.mark.parametrize("name", [name for name in CLASSES if name not in ("BertModel", "BertForQuestionAnswering")])
def test_num_items_in_batch_divides_the_loss(name):
    fused, inputs = pair(name)[1], batch(name)
    items = 3 * (inputs["labels"] != -100).sum()
    torch.testing.assert_close(fused(**inputs, num_items_in_batch=items).loss * 3, fused(**inputs).loss)


def test_torch_compile_around_it():
    stock, fused = pair()
    compiled = torch.compile(lambda inputs: fused(**inputs).loss * 2, backend="aot_eager")
    for mask, stance in (("right", "default"), ("mixed", "fail_on_recompile")):
        inputs = batch(mask=mask)
        with torch.compiler.set_stance(stance):
            losses = compiled(inputs), stock(**inputs).loss * 2
        grads = (torch.autograd.grad(loss, m.parameters()) for loss, m in zip(losses, (fused, stock), strict=True))
        torch.testing.assert_close(*grads)


def test_torch_compile_keeps_the_fast_path():
    stock, fused = pair("BertModel")
    fused.compile(backend="eager")
    assert_same(stock, fused, batch("BertModel"))


def test_padding_and_unread_rows_cost_no_matmuls(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    with FlopCounterMode(display=False) as counter:
        pair("BertForMaskedLM")[1](
            **(
                inputs := batch("BertForMaskedLM")
                | {"labels": torch.full((4, 7), -100, device=DEVICE).index_fill(1, torch.tensor(0, device=DEVICE), 1)}
            )
        )
    real, read, layer, keys = inputs["attention_mask"].sum(), 4, 4 * 32 * 32 + 2 * 32 * 48, 2 * 32 * 32
    weights = real * (layer + keys) + read * (layer - keys + 32 * 32 + 32 * 50)
    assert counter.get_flop_counts()["Global"][torch.ops.aten.addmm] == 2 * weights


@pytest.mark.parametrize(
    ("cpu", "gpu", "sentences", "packs"),
    [
        ("torch", "torch", 1, False),
        ("torch", "torch", 9, True),
        ("torch", "triton", 9, False),
        ("torch", "triton", 19, True),
        ("triton", "triton", 1, True),
    ],
)
def test_small_unpadded_inference_calls_transformers_layers(cpu, gpu, sentences, packs, monkeypatch):
    (stock, fused), inputs = pair(), {"input_ids": torch.randint(50, (sentences, 7), device=DEVICE)}
    backends, packed, pack = iter([gpu, cpu]), [], padded._packed_states
    monkeypatch.setattr(padded, "backend_for", lambda _: next(backends))
    monkeypatch.setattr(padded, "_packed_states", lambda *arguments: packed.append(1) or pack(*arguments))
    assert_same(stock.eval(), fused.eval(), inputs)
    assert bool(packed) == packs


def test_inference_with_no_graph(backend):
    (stock, fused), inputs = pair(num_hidden_layers=1), batch(mask="mixed")
    with torch.inference_mode():
        torch.testing.assert_close(fused.eval()(**inputs).logits, stock.eval()(**inputs).logits)


def test_masks_come_from_a_device_in_one_copy(monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(1) or torch.ones_like(tensor, device="cpu"))
    masks = torch.ones(2, 3, 4, device="meta")
    assert [len(places) for places in find_places(masks.shape[1:], masks.device, *masks, False)] == [12, 12, 0]
    assert len(copies) == 1
