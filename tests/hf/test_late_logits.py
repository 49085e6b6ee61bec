"""Training skips the masked-LM logits. Who reads them gets transformers' values, or the remedy."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from tests.hf.models import assert_same, batch, matmul_rows, pair

NAME = "BertForMaskedLM"
READS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "get": lambda output: output.get("logits"),
    "index": lambda output: output[1],
    "slice": lambda output: output[:2][1],
    "tuple": lambda output: output.to_tuple()[1],
    "dict": lambda output: dict(output)["logits"],
    "rebuilt": lambda output: type(output)(dict(output.items())).logits,
}


@pytest.mark.parametrize("read", READS)
def test_a_loss_of_ones_own_gets_the_logits_and_their_gradient(read):
    def step(model):
        output = model(**inputs)
        with torch.no_grad():
            logits = READS[read](output)
        return logits, torch.autograd.grad(output.loss + logits.sin().mean(), model.parameters())

    (stock, fused), inputs = pair(NAME), batch(NAME, "mixed")
    torch.testing.assert_close(step(fused), step(stock), rtol=1e-4, atol=1e-5)
    assert matmul_rows(lambda: READS[read](fused(**inputs))) == 2 * 28


def test_pre_training_keeps_its_outputs_in_their_order():
    (stock, fused), inputs = pair("ErnieForPreTraining"), batch("ErnieForPreTraining")
    found, expected = fused(**inputs), stock(**inputs)
    assert isinstance(found, type(expected)) and list(found) == list(expected)
    torch.testing.assert_close(found[2], expected[2])
    torch.testing.assert_close(pickle.loads(pickle.dumps(found)), expected)


def test_looking_at_an_output_computes_nothing():
    output = pair(NAME)[1](**batch(NAME))
    assert not matmul_rows(lambda: (repr(output), output[0], output["loss"], type(output)(dict(output.items()))))


def test_logits_on_request():
    (stock, fused), inputs = pair(NAME), batch(NAME)
    assert type(fused(**inputs, output_logits=True)) is type(stock(**inputs))
    fused.output_logits = True
    assert_same(stock, fused, inputs)


@pytest.mark.parametrize("change", ["weights", "inputs", "hook"])
def test_logits_that_would_be_of_another_pass_are_refused(change):
    fused, inputs = pair(NAME)[1], batch(NAME)
    if change == "hook":
        fused.register_forward_hook(lambda *_: None)
    output = fused(**inputs)
    output.loss.backward()
    if change == "weights":
        for weight in fused.parameters():
            weight.data -= weight.grad
    elif change == "inputs":
        inputs["input_ids"].zero_()
    with pytest.raises(RuntimeError, match=r"model\.output_logits = True"):
        output.logits.argmax(-1)


@pytest.mark.parametrize("edit", [lambda weight: weight.data.add_(0.01), lambda weight: weight.detach().neg_()])
def test_after_a_change_to_any_one_weight_the_logits_are_right_or_refused(edit):
    (stock, fused), inputs, refused = pair(NAME, num_hidden_layers=1), batch(NAME), []
    for name, weight in fused.named_parameters():
        stock.load_state_dict(fused.state_dict())
        fused.output_logits, output = False, fused(**inputs, output_logits=False)
        edit(weight)
        try:
            torch.testing.assert_close(output.logits, stock(**inputs).logits, rtol=1e-4, atol=1e-5)
        except RuntimeError as error:
            assert "have changed since" in str(error)
            refused.append(name)
    assert "cls.predictions.bias" in refused and len(refused) > 15


def test_with_no_labels_the_logits_are_those_of_the_call():
    (stock, fused), inputs = pair(NAME), batch(NAME)
    output = fused(**inputs | {"labels": torch.full_like(inputs["labels"], -100)})
    fused.bert.encoder.layer[0].output.dense.weight.data.neg_()
    torch.testing.assert_close(output.logits, stock(**inputs).logits, rtol=1e-4, atol=1e-5)


def test_with_dropout_the_logits_can_be_read_after_backward(backend):
    output = pair(NAME, hidden_dropout_prob=0.2, num_hidden_layers=1)[1](**batch(NAME))
    output.loss.div_(2).backward()
    assert output.logits.isfinite().all()


def test_the_stand_in_among_the_items_names_the_remedy():
    _, logits = pair(NAME)[1](**batch(NAME)).values()
    for use in (lambda: logits.shape, lambda: logits[0], lambda: F.softmax(logits, -1), lambda: torch.exp(logits)):
        with pytest.raises((AttributeError, TypeError), match="output_logits"):
            use()


@pytest.mark.usefixtures("lone_process")
def test_under_accelerates_mixed_precision():
    from accelerate import Accelerator

    accelerator, inputs = Accelerator(mixed_precision="bf16"), batch(NAME)
    stock, fused = accelerator.prepare(*pair(NAME))
    output = fused(**inputs)
    assert not fused.output_logits
    torch.testing.assert_close(output.logits, stock(**inputs).logits, rtol=0.05, atol=0.05)
