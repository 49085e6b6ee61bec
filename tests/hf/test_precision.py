import copy

import pytest
import torch

from tests import DEVICE
from tests.hf.models import batch, pair, results


def grouped(found, model):
    """The outputs as one vector, then the gradient of each matrix, then those of all vectors as one.

    The error of a handful of numbers, such as a loss alone, is too much a matter of luck to compare.
    """
    names = dict(model.named_parameters())
    outputs = [value for key, value in found.items() if key not in names]
    outputs = [part for value in outputs for part in (value if isinstance(value, tuple) else [value])]
    grads = [found[key] for key in names if key in found]
    groups = [
        outputs,
        *([grad] for grad in grads if grad.numel() > 100),
        [grad for grad in grads if grad.numel() <= 100],
    ]
    return [torch.cat([part.detach().flatten().double() for part in group]) for group in groups]


@pytest.mark.parametrize(
    "name", ["BertModel", "BertForPreTraining", "BertForMultipleChoice", "BertForQuestionAnswering"]
)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast"])
def test_error_is_within_2x_and_3x_of_transformers(backend, name, precision):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "autocast": torch.float32}[precision]
    stock, fused = (model.to(dtype) for model in pair(name))
    inputs = batch(name, "mixed") | {"output_hidden_states": "Choice" in name}
    truth = results(copy.deepcopy(stock).double(), inputs)
    for model in (stock, fused):
        model.forward = torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "autocast")(model.forward)
    ours, theirs = results(fused, inputs), results(stock, inputs)
    assert all(ours[key].dtype == theirs[key].dtype for key in ours.keys() - {"loss", "hidden_states"})
    groups = (grouped({key: found[key] for key in ours}, stock) for found in (ours, theirs, truth))
    for index, (our, their, true) in enumerate(zip(*groups, strict=True)):
        assert (our - true).norm() <= (3 if index else 2) * (their - true).norm(), f"group {index}"


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)], ids=str)
def test_weights_in_one_16_bit_type_under_autocast_to_the_other(dtypes, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    models, inputs = pair("BertForMaskedLM", num_hidden_layers=1), batch("BertForMaskedLM")
    truth = results(copy.deepcopy(models[0]).to(dtypes[0]).float(), inputs)
    for model in models:
        with torch.autocast("cuda", dtypes[1]):
            loss = model.to(dtypes[0])(**inputs).loss
        loss.backward()
    theirs, ours = (
        torch.cat([(weight.grad - truth[name]).flatten() for name, weight in model.named_parameters()]).norm()
        for model in models
    )
    assert ours <= 3 * theirs
