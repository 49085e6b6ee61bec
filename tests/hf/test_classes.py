import copy
import inspect
import pickle

import pytest
import torch
import transformers
from torch import nn

import fastbert
from fastbert import hf
from fastbert.hf import padded
from fastbert.hf.dropin import DropIn
from tests import DEVICE
from tests.hf.models import (
    CLASSES,
    EVERY_CLASS,
    LABELS,
    MASKS,
    assert_same,
    batch,
    config,
    matmul_rows,
    pair,
    results,
    without,
)

LATER = torch.arange(1, 7, device=DEVICE)

every_class = pytest.mark.parametrize("name", EVERY_CLASS)
bert_classes = pytest.mark.parametrize("name", CLASSES)
# Families share the encoder, so on the kernels each runs under one head.
ON_KERNELS = [
    *("BertModel", "BertForPreTraining", "BertForSequenceClassification", "RobertaForTokenClassification"),
    *("DistilBertForQuestionAnswering", "ElectraForMaskedLM", "ErnieForMultipleChoice"),
]


@pytest.mark.parametrize("name", ON_KERNELS)
def test_outputs_and_gradients_match_on_the_kernels(name, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    assert_same(*pair(name), batch(name, "mixed"))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU always packs")
@pytest.mark.parametrize("name", ON_KERNELS)
def test_a_cpu_calls_transformers_layers_where_there_is_little_to_skip(name, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "auto")
    monkeypatch.setattr(padded, "layer_outputs", None)
    (stock, fused), inputs = pair(name), batch(name, "mixed")
    assert_same(stock, fused, inputs)
    assert_same(stock.eval(), fused.eval(), inputs | {"output_hidden_states": True})


@every_class
def test_every_position_matches_under_each_mask_and_mode(name, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    stock, fused = pair(name)
    # With no token, the discriminator's loss is a mean over nothing.
    masks = [mask for mask in MASKS if (name, mask) != ("ElectraForPreTraining", "zero")]
    for mask in masks if name in CLASSES or "PreTraining" in name else ["mixed"]:
        inputs = batch(name, mask)
        assert_same(stock.train(), fused.train(), inputs)
        assert_same(stock, fused, inputs | {"output_hidden_states": True})
        assert_same(stock.eval(), fused.eval(), inputs)
        assert_same(stock, fused, without(inputs, *LABELS) | {"output_hidden_states": mask == "full"})
    assert_same(stock, fused, batch(name, "full"))


@bert_classes
@pytest.mark.parametrize("mask", ["right", "mixed"])
def test_skip_padding_leaves_zeros(name, mask):
    (stock, fused), inputs = pair(name), batch(name, mask)
    fused.skip_padding = True
    assert_same(stock, fused, inputs | {"output_hidden_states": True}, skipped=True)
    assert_same(stock.eval(), fused.eval(), inputs, skipped=True)


@every_class
def test_padding_is_computed_only_where_it_can_be_seen(name):
    fused, inputs = pair(name)[1], batch(name)
    if "Token" in name or "Question" in name or name.endswith("Model"):
        inputs = without(inputs, *LABELS)
    elif inputs["labels"].ndim == 2:
        inputs["labels"] = torch.zeros(4, 7, dtype=torch.long, device=DEVICE).index_fill(1, LATER, -100)
    real, seen = inputs["attention_mask"].sum(), "labels" not in inputs or name == "ElectraForPreTraining"
    assert matmul_rows(lambda: fused(**inputs)) == (2 * 28 if seen else real + 4)
    fastbert.fuse(fused, skip_padding=True)
    assert matmul_rows(lambda: fused(**inputs)) == (2 * real if seen else real + 4)


class MeanClassifier(nn.Module):
    def forward(self, states):
        return states.mean(1)[:, :2]


def test_a_head_that_reads_every_position_gets_them():
    models = pair("RobertaForSequenceClassification")
    for model in models:
        model.classifier = MeanClassifier()
    assert_same(*models, batch())
    assert_same(*pair("ElectraForMultipleChoice", summary_type="mean"), batch("ElectraForMultipleChoice"))


@pytest.mark.parametrize(
    ("name", "skip"), [("BertForSequenceClassification", False), ("BertForMaskedLM", False), ("BertModel", True)]
)
def test_hidden_states_get_their_gradient(backend, name, skip):
    def saliency(model):
        output = model(**inputs, output_hidden_states=True)
        gradients = torch.autograd.grad(output[1 if skip else 0].sum(), output.hidden_states[: 2 if skip else 3])
        return [gradient[inputs["attention_mask"].bool()] if skip else gradient for gradient in gradients]

    (stock, fused), inputs = pair(name), batch(name, "mixed")
    torch.testing.assert_close(saliency(fastbert.fuse(fused, skip_padding=skip)), saliency(stock), rtol=1e-4, atol=1e-5)


def test_the_pooler_reads_the_last_hidden_state():
    inputs = batch("BertModel")
    outputs = [model(**inputs) for model in pair("BertModel")]
    torch.testing.assert_close(*(torch.autograd.grad(each[1].sum(), each[0]) for each in outputs))


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_a_batch_with_no_token(backend, name):
    assert_same(*pair(name, num_hidden_layers=1), batch(name, "zero"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32, torch.bfloat16])
def test_mask_types(dtype):
    inputs = batch("BertModel", "mixed")
    assert_same(*pair("BertModel"), inputs | {"attention_mask": inputs["attention_mask"].to(dtype)})


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel", "DistilBertModel", "ElectraModel", "ErnieModel"])
def test_optional_inputs(name):
    (stock, fused), inputs = pair(name), batch(name)
    assert_same(stock, fused, {"inputs_embeds": stock.embeddings.word_embeddings(inputs["input_ids"]).detach()})
    if name == "ErnieModel":
        assert_same(stock, fused, inputs | {"task_type_ids": inputs["token_type_ids"] + 1})
    assert_same(stock, fused, {"input_ids": inputs["input_ids"]})
    assert_same(stock, fused, {"input_ids": inputs["input_ids"].T[:1, :1]})
    assert_same(stock, fused, inputs | {"position_ids": torch.randint(16, (4, 7), device=DEVICE)})
    shared = {"position_ids": torch.arange(3, 10, device=DEVICE)[None], "token_type_ids": inputs["token_type_ids"][:1]}
    assert_same(stock, fused, {"input_ids": inputs["input_ids"], **shared})


def test_inputs_embeds_get_their_gradient():
    inputs, embeds = without(batch(mask="mixed"), "input_ids"), torch.randn(4, 7, 32, device=DEVICE).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(m(**inputs, inputs_embeds=embeds).loss, embeds) for m in pair()))


@every_class
def test_signature_positional_arguments_and_tuples(name):
    (stock, fused), inputs = pair(name), batch(name, "full")
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    assert inspect.signature(type(fused)) == inspect.signature(type(stock))
    leading = [inputs.pop(key) for key in list(inspect.signature(stock.forward).parameters)[:2]]
    torch.testing.assert_close(*(model(*leading, **inputs, return_dict=False) for model in (fused, stock)))
    assert type(fused(*leading)) is type(stock(*leading))
    with pytest.raises(TypeError, match="multiple values"):
        fused(*leading, input_ids=leading[0])


def test_no_masked_token_gives_zero_loss_and_gradients(backend):
    inputs = batch("BertForMaskedLM") | {"labels": torch.full((4, 7), -100, device=DEVICE)}
    found = results(pair("BertForMaskedLM", num_hidden_layers=1)[1], inputs | {"num_items_in_batch": 0})
    assert len(found) > 20 and not any(value.any() for name, value in found.items() if name != "logits")


@bert_classes
def test_saved_files_are_those_of_transformers(name, tmp_path):
    stock = pair(name)[0]
    stock.save_pretrained(tmp_path / "start")
    for package in (transformers, fastbert):
        model = getattr(package, name).from_pretrained(tmp_path / "start")
        model.save_pretrained(tmp_path / package.__name__)
    theirs, ours = ({f.name: f.read_bytes() for f in (tmp_path / p).iterdir()} for p in ("transformers", "fastbert"))
    assert ours == theirs and type(model.base_model) is fastbert.BertModel
    assert_same(stock.eval(), model.to(DEVICE), batch(name))


@bert_classes
def test_constructors_draw_the_same_weights(name):
    def build(package):
        torch.manual_seed(1)
        return getattr(package, name)(config()).state_dict()

    torch.testing.assert_close(build(fastbert), build(transformers), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_fused_and_own_their_weights(duplicate):
    stock, fused = pair("ElectraForMaskedLM")
    fused(**batch("BertForMaskedLM"))
    second = duplicate(fused)
    nn.init.zeros_(fused.electra.encoder.layer[0].attention.self.query.weight)
    assert_same(stock, second, batch("BertForMaskedLM"))


def test_a_class_pickled_by_the_first_release_is_found():
    assert pickle.loads(b"cfastbert.model.classes\nBertForMaskedLM\n.") is fastbert.BertForMaskedLM


@pytest.mark.parametrize("name", [name for name in EVERY_CLASS if name.startswith(("Bert", "XLM", "Distil"))])
def test_auto_classes_load_and_save_what_transformers_does(name, tmp_path):
    stock, auto = pair(name)[0].eval(), "AutoModel" + "".join(name.partition("For")[1:])
    stock.save_pretrained(tmp_path / "theirs")
    fused = getattr(hf, auto).from_pretrained(tmp_path / "theirs").to(DEVICE)
    assert isinstance(fused, DropIn) and isinstance(fused, type(stock)) and not fused.use_kernels
    assert_same(stock, fused, batch(name))
    fused.save_pretrained(tmp_path / "ours")
    assert len({(folder / "model.safetensors").read_bytes() for folder in tmp_path.iterdir()}) == 1
    assert type(getattr(transformers, auto).from_pretrained(tmp_path / "ours")) is type(stock)


def test_skip_padding_is_an_option_of_every_way_in(tmp_path):
    stock, inputs = pair("BertModel")[0], batch("BertModel")
    stock.save_pretrained(tmp_path)
    for model in (
        hf.BertModel.from_pretrained(tmp_path, skip_padding=True),
        hf.AutoModel.from_pretrained(tmp_path, skip_padding=True, output_loading_info=True)[0],
        hf.AutoModel.from_config(config(), skip_padding=True),
        fastbert.fuse(fastbert.fuse(stock, skip_padding=True)),
    ):
        assert torch.equal(model.to(DEVICE)(**inputs)[0].any(-1), inputs["attention_mask"].bool())
        assert "skip_padding" not in model.config.to_dict()


def test_an_auto_class_gives_another_architecture_as_it_is():
    settings = transformers.MPNetConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    with pytest.warns(fastbert.SlowPathWarning, match="MPNetModel is transformers' own") as caught:
        assert type(hf.AutoModel.from_config(settings)) is transformers.MPNetModel
    assert len(caught) == 1


def test_counted_positions_allow_more_padding_than_the_table_has_rows():
    (stock, fused), ids = pair("RobertaModel"), torch.ones(1, 20, dtype=torch.long, device=DEVICE)
    ids[0, :14] = 5
    assert_same(stock, fused, {"input_ids": ids, "attention_mask": ids != 1})
    with pytest.raises(ValueError, match="15 tokens long, but the model has 14 positions"):
        fused(torch.full((1, 15), 5, device=DEVICE))


def test_fuse_finds_a_bert_inside_a_larger_model():
    larger = nn.ModuleDict({"text": nn.Sequential(transformers.BertModel(config())), "head": nn.Linear(32, 2)})
    assert fastbert.fuse(fastbert.fuse(larger)) is larger and type(larger["text"][0]) is fastbert.BertModel


def test_fuse_says_what_it_cannot_do():
    with pytest.raises(ValueError, match="no BERT in Linear"):
        fastbert.fuse(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="not a str"):
        fastbert.fuse("bert-base-uncased")
    stock = pair()[0]
    stock.forward = torch.autocast("cpu")(stock.forward)
    with pytest.raises(ValueError, match="already wrapped"):
        fastbert.fuse(stock)
    assert type(stock.bert) is transformers.BertModel


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": torch.ones(5).long()}, r"must be \[batch, length\]"),
        ({"input_ids": torch.ones(1, 17).long()}, "17 tokens long, but the model has 16 positions"),
        ({"input_ids": torch.ones(1, 3).long(), "labels": torch.ones(1).long()}, r"labels must be \[1, 3\]"),
        ({"input_ids": torch.tensor([[1, 50]])}, "token id 50"),
    ],
)
def test_bad_input_is_named(inputs, message, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    with pytest.raises((ValueError, IndexError), match=message):
        fastbert.BertForMaskedLM(config())(**inputs)
