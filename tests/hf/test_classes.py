import copy
import inspect
import pickle

import pytest
import torch
import transformers
from torch import nn

import fastbert
from tests import DEVICE
from tests.hf.models import CLASSES, LABELS, MASKS, assert_same, batch, config, pair, results, without

every_class = pytest.mark.parametrize("name", CLASSES)


@every_class
def test_outputs_and_gradients_match(backend, name):
    assert_same(*pair(name), batch(name, "mixed"))


@every_class
@pytest.mark.parametrize("mask", MASKS)
def test_masks_modes_and_hidden_states(name, mask):
    (stock, fused), inputs = pair(name), batch(name, mask)
    assert_same(stock, fused, inputs)
    assert_same(stock, fused, inputs | {"output_hidden_states": True})
    assert_same(stock.eval(), fused.eval(), inputs)
    assert_same(stock, fused, without(inputs, *LABELS) | {"output_hidden_states": mask == "full"})


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_a_batch_with_no_token(backend, name):
    assert_same(*pair(name, num_hidden_layers=1), batch(name, "zero"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32, torch.bfloat16])
def test_mask_types(dtype):
    inputs = batch("BertModel", "mixed")
    assert_same(*pair("BertModel"), inputs | {"attention_mask": inputs["attention_mask"].to(dtype)})


def test_optional_inputs():
    (stock, fused), inputs = pair("BertModel"), batch("BertModel")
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
    leading = inputs.pop("input_ids"), inputs.pop("attention_mask")
    torch.testing.assert_close(*(model(*leading, **inputs, return_dict=False) for model in (fused, stock)))
    assert type(fused(*leading)) is type(stock(*leading))
    with pytest.raises(TypeError, match="multiple values"):
        fused(*leading, input_ids=leading[0])


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForPreTraining"])
def test_training_logits_on_request(name):
    (stock, fused), inputs = pair(name), batch(name, "full")
    torch.testing.assert_close(dict(fused(**inputs, output_logits=True)), dict(stock(**inputs)))
    fused.output_logits = True
    assert_same(stock, fused, batch(name, "mixed"))


def test_no_masked_token_gives_zero_loss_and_gradients(backend):
    inputs = batch("BertForMaskedLM") | {"labels": torch.full((4, 7), -100, device=DEVICE)}
    found = results(pair("BertForMaskedLM", num_hidden_layers=1)[1], inputs | {"num_items_in_batch": 0})
    assert len(found) > 20 and not any(value.any() for value in found.values())


@every_class
def test_saved_files_are_those_of_transformers(name, tmp_path):
    stock = pair(name)[0]
    stock.save_pretrained(tmp_path / "start")
    for package in (transformers, fastbert):
        model = getattr(package, name).from_pretrained(tmp_path / "start")
        model.save_pretrained(tmp_path / package.__name__)
    theirs, ours = ({f.name: f.read_bytes() for f in (tmp_path / p).iterdir()} for p in ("transformers", "fastbert"))
    assert ours == theirs and type(model.base_model) is fastbert.BertModel
    assert_same(stock.eval(), model.to(DEVICE), batch(name))


@every_class
def test_constructors_draw_the_same_weights(name):
    def build(package):
        torch.manual_seed(1)
        return getattr(package, name)(config()).state_dict()

    torch.testing.assert_close(build(fastbert), build(transformers), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_fused_and_own_their_weights(duplicate):
    stock, fused = pair("BertForMaskedLM")
    fused(**batch("BertForMaskedLM"))
    second = duplicate(fused)
    nn.init.zeros_(fused.bert.encoder.layer[0].attention.self.query.weight)
    assert_same(stock, second, batch("BertForMaskedLM"))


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
def test_bad_input_is_named(inputs, message):
    with pytest.raises((ValueError, IndexError), match=message):
        fastbert.BertForMaskedLM(config())(**inputs)
