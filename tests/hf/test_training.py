"""What a training script does to a model, with no other library."""

import pytest
import torch
import transformers
import triton
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastbert
from fastbert.hf.selection import select_tokens
from tests import DEVICE
from tests.hf.models import CLASSES, assert_same, batch, pair, results
from tests.model.test_launches import Launches


def checkpointed(model, **options):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options)
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_dropout(backend, reentrant):
    fused, inputs = pair(hidden_dropout_prob=0.2, num_hidden_layers=1)[1], batch()
    # The hook that checkpointing puts on the embeddings changes how their dropout is drawn.
    fused.bert.embeddings.dropout.p = 0.0

    def seeded(model):
        torch.manual_seed(1)
        with FlopCounterMode(display=False) as counter:
            return results(model, inputs), counter.get_total_flops()

    (plain, work), (recomputed, more_work) = seeded(fused), seeded(checkpointed(fused, use_reentrant=reentrant))
    torch.testing.assert_close(plain, recomputed)
    assert more_work > 1.2 * work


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


def meta_gradient(model, inputs):
    """Of one second-order step of MAML."""
    weights = dict(model.named_parameters())
    steps = torch.autograd.grad(model(**inputs).loss, list(weights.values()), create_graph=True)
    moved = {name: weight - 0.05 * step for (name, weight), step in zip(weights.items(), steps, strict=True)}
    return torch.autograd.grad(torch.func.functional_call(model, moved, (), inputs).loss, list(weights.values()))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertForMaskedLM"])
def test_second_order_gradients_are_right_on_the_references(name, attention, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    (stock, fused), inputs = pair(name, attn_implementation="eager"), batch(name)
    fused.set_attn_implementation(attention)
    torch.testing.assert_close(meta_gradient(fused, inputs), meta_gradient(stock, inputs), rtol=1e-4, atol=1e-5)


def test_second_order_gradients_on_the_kernels_name_the_remedy(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="FASTBERT_BACKEND=torch"):
        meta_gradient(pair(num_hidden_layers=1)[1], batch())


def test_pre_training_on_a_ragged_batch_takes_at_most_450_launches_and_one_wait(monkeypatch):
    """BERT-base in bf16 on meta tensors, which hold no values: any other wait for the device would raise."""
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    real = torch.arange(512) < torch.tensor([16, 512, 100, 333])[:, None]
    waits = [real & (torch.rand(real.shape) < 0.15)]
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: waits.pop())
    with torch.device("meta"):
        model, ids = fastbert.BertForPreTraining(transformers.BertConfig()).bfloat16(), torch.zeros(real.shape).long()
    launches = Launches()
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *call: launches.kernel(*call))
    with launches:
        model(ids, real, ids, labels=ids, next_sentence_label=ids[:, 0]).loss.backward()
    assert launches.counts["attention_forward_kernel"] == 12 and launches.counts.total() <= 450, launches.counts


def test_inference_with_no_graph(backend):
    (stock, fused), inputs = pair(num_hidden_layers=1), batch(mask="mixed")
    with torch.inference_mode():
        torch.testing.assert_close(fused.eval()(**inputs).logits, stock.eval()(**inputs).logits)


def test_masks_come_from_a_device_in_one_copy(monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(1) or torch.ones_like(tensor, device="cpu"))
    masks = torch.ones(2, 3, 4, device="meta")
    assert [len(places) for places in select_tokens(masks[0], *masks, False, longest_first=True)] == [12, 12, 0]
    assert len(copies) == 1
