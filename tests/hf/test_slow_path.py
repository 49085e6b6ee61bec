"""What the packed encoder cannot do still gives transformers' answer, with one notice."""

import contextlib

import pytest
import torch
import transformers
from torch import nn

import fastbert
from fastbert.model import internals
from tests import DEVICE
from tests.hf.models import CLASSES, LABELS, assert_same, batch, pair, without


@contextlib.contextmanager
def one_notice(reason):
    with pytest.warns(fastbert.SlowPathWarning, match=f"slower code because .*{reason}") as caught:
        yield
    assert [notice.category for notice in caught].count(fastbert.SlowPathWarning) == 1


def assert_falls_back(models, inputs, reason):
    with one_notice(reason):
        for _ in range(2):
            assert_same(*models, inputs)


@pytest.mark.parametrize("name", [*CLASSES, "DistilBertForMaskedLM", "RobertaModel", "ElectraForPreTraining"])
def test_output_attentions(name):
    models, inputs = pair(name, attn_implementation="eager"), batch(name, "mixed") | {"output_attentions": True}
    assert_falls_back(models, inputs, "output_attentions")
    assert len(models[1](**inputs).attentions) == 2
    # transformers has now hooked the layers, which must not keep the model slow.
    assert_same(*models, batch(name))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "relu"}, "activation is relu"),
        ({"hidden_act": "gelu_new"}, "activation is gelu_new"),
        ({"is_decoder": True, "use_cache": False}, "decoder"),
        ({"is_causal": True}, "is_causal"),
        ({"output_attentions": True, "attn_implementation": "eager"}, "output_attentions"),
        ({"attn_implementation": "eager"}, "empty sequence"),
    ],
)
def test_configs(changes, reason):
    assert_falls_back(pair(**changes), batch(mask="mixed"), reason)


def test_arguments():
    inputs = without(batch(), "attention_mask")
    pairs = torch.rand(4, 1, 7, 7, device=DEVICE) > 0.3
    assert_falls_back(pair(), inputs | {"attention_mask": pairs}, "not one value a token")
    restarts = torch.arange(7, device=DEVICE).expand(4, 7) % 4
    assert_falls_back(pair(), inputs | {"position_ids": restarts}, "position_ids jump")
    assert_falls_back(pair(), batch() | {"output_hidden_states": [1]}, "picks layers")


def test_transformers_code_on_request_needs_no_notice():
    (stock, fused), inputs = pair("BertForMaskedLM"), batch("BertForMaskedLM")
    torch.testing.assert_close(dict(fused(**inputs, use_transformers=True)), dict(stock(**inputs)), rtol=0, atol=0)


def test_float64_has_no_kernels(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    assert_falls_back([model.double() for model in pair()], batch(), "dtype")


def doubled(module, inputs, output):
    return output * 2


HOOKS = {
    "forward": lambda module: module.register_forward_hook(doubled),
    "before forward": lambda module: module.register_forward_pre_hook(lambda _, x: (x[0].flip(1), *x[1:])),
    "backward": lambda module: module.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2, *grads[1:])),
    "patch": lambda module: setattr(module, "forward", lambda *x, own=module.forward, **y: own(*x, **y).flip(1)),
}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("path", ["bert.encoder.layer.1", "bert.encoder.layer.0.output", "cls.predictions"])
def test_hooks_on_inner_modules(path, kind):
    models = pair("BertForMaskedLM")
    for model in models:
        HOOKS[kind](model.get_submodule(path))
    assert_falls_back(models, batch("BertForMaskedLM"), "(hook|code is not BERT's)")


@pytest.mark.parametrize("path", ["bert", "bert.encoder", "bert.encoder.layer.0.attention.self.key", "bert.pooler"])
def test_a_hook_counts_from_when_it_is_added_until_it_is_removed(path):
    (stock, fused), inputs, shapes = pair(), batch(), []
    fused(**inputs)
    with fused.get_submodule(path).register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[:2])):
        assert_falls_back((stock, fused), inputs, "hook")
    assert shapes == [(4, 7)] * 2
    assert_same(stock, fused, inputs | {"output_hidden_states": True})


def test_a_hook_on_every_module():
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y * 2 if type(m) is nn.LayerNorm else y):
        assert_falls_back(pair(), batch(), "hook on every module")


@pytest.mark.parametrize("path", ["bert.embeddings", "bert.embeddings.word_embeddings", "classifier"])
def test_hooks_on_embeddings_and_classifiers_keep_the_fast_path(path):
    models = pair("BertForTokenClassification")
    for model in models:
        model.get_submodule(path).register_forward_hook(lambda _, x, y: y * torch.arange(7, device=DEVICE)[:, None])
    assert_same(*models, batch("BertForTokenClassification"))


def test_a_replaced_activation():
    models = pair()
    for model in models:
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn = nn.ReLU()
    assert_falls_back(models, batch(), "ReLU")


def test_a_replaced_loss():
    models = pair("DistilBertForMaskedLM")
    for model in models:
        model.mlm_loss_fct.label_smoothing = 0.2
    assert_falls_back(models, batch("DistilBertForMaskedLM"), "loss of its own")


def test_a_renamed_private_name_of_transformers_is_no_crash(monkeypatch):
    monkeypatch.setattr(internals, "CAPTURING", "transformers.utils.renamed")
    unknown = type("Unknown", (fastbert.BertModel,), {})
    internals.allow_capturing(unknown, transformers.BertModel)
    (stock, fused), inputs = pair("BertModel", attn_implementation="eager"), batch("BertModel")
    fused.__class__ = unknown
    assert_same(stock, fused, inputs)
    with one_notice("output_attentions"), pytest.raises(RuntimeError, match="gives no attentions"):
        fused(**inputs, output_attentions=True)


def test_a_decoder_generates():
    stock, fused = pair("BertLMHeadModel", is_decoder=True)
    prompt = {"input_ids": torch.tensor([[3, 4]], device=DEVICE), "max_new_tokens": 3}
    with one_notice("decoder"):
        assert torch.equal(fused.generate(**prompt), stock.generate(**prompt))


def test_an_exported_model_takes_other_masks():
    stock, fused = (model.eval() for model in pair(num_hidden_layers=1))
    first, second = (without(batch(mask=mask), *LABELS) for mask in ("right", "mixed"))
    with one_notice("traced"):
        exported = torch.export.export(fused, (), first).module()
    torch.testing.assert_close(exported(**second).logits, stock(**second).logits)


def test_torch_func():
    def gradient(model):
        return torch.func.grad(lambda x: model(inputs_embeds=x).logits.sum())(torch.ones(2, 3, 32, device=DEVICE))

    with one_notice("torch.func"):
        torch.testing.assert_close(*map(gradient, pair(attn_implementation="eager")))


def test_an_attention_function_of_ones_own(monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "values", lambda module, q, k, v, *_, **__: (v.transpose(1, 2), None))
    assert_falls_back(pair(attn_implementation="values"), batch(), "attention function")


EDITS = {
    "scale of its own": lambda layer: setattr(layer.attention.self, "scaling", 1 / 64),
    "causal": lambda layer: setattr(layer.attention.self, "is_causal", True),
    "a function of its own": lambda layer: (
        delattr(layer.intermediate, "intermediate_act_fn"),
        setattr(layer.intermediate, "intermediate_act_fn", torch.relu),
    ),
}


@pytest.mark.parametrize("reason", EDITS)
def test_edited_attributes(reason, backend):
    models = pair()
    for model in models:
        EDITS[reason](model.bert.encoder.layer[0])
    assert_falls_back(models, without(batch(), "attention_mask"), reason)


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "DistilBertForMaskedLM"])
def test_pruned_heads_keep_the_fast_path(name, backend, monkeypatch):
    monkeypatch.setattr("fastbert.hf.padded.ROWS_WORTH_SKIPPING", 0)
    models, kept = pair(name), torch.arange(16, device=DEVICE)
    for model in models:
        for path, module in list(model.named_modules()):
            if path.endswith(("query", "key", "value", "q_lin", "k_lin", "v_lin", "attention.output.dense", "out_lin")):
                pruned = transformers.pytorch_utils.prune_linear_layer(module, kept, dim=int("out" in path))
                model.set_submodule(path, pruned)
    assert_same(*models, batch(name, "mixed"))


def test_a_torch_that_keeps_hooks_elsewhere(monkeypatch):
    monkeypatch.setattr(internals, "HOOKS", ("_hooks_of_a_later_release",))
    monkeypatch.setattr("fastbert.hf.dropin.can_read_modules", internals.can_read_modules.__wrapped__)
    assert_falls_back(pair(), batch(), "cannot see hooks")
