"""Tiny models and batches, and their comparison with transformers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import fastbert
from fastbert.hf.classes import MIXINS
from fastbert.model.families import FAMILIES
from tests import DEVICE

EVERY_CLASS = [name for name in MIXINS if hasattr(transformers, name)]
CLASSES = [name for name in EVERY_CLASS if name.startswith("Bert")]
MASKS = {
    "full": ["1111111"] * 4,
    "right": ["1111111", "1110000", "1000000", "1111100"],
    "mixed": ["0011111", "1101001", "0000000", "1111000"],
    "zero": ["0000000"] * 4,
}
LABELS = ("labels", "next_sentence_label", "start_positions", "end_positions")


def config(name="Bert", **changes):
    """Of the family whose name begins `name`. ELECTRA has its projection, and ERNIE its table of tasks."""
    family = next(family for family in FAMILIES.values() if name.startswith(family.name))
    sizes = {"hidden_size": 32, family.inner_width: 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    own = {"Electra": {"embedding_size": 16}, "Ernie": {"use_task_id": True}}.get(family.name, {})
    settings = {"vocab_size": 50, "max_position_embeddings": 16, **sizes, **dict.fromkeys(family.dropouts, 0.0), **own}
    return getattr(transformers, f"{family.name}Config")(**settings | changes)


def stock_model(name, **changes):
    """In training mode. Biases and norms are off their starting values."""
    stock = getattr(transformers, name)(config(name, **changes))
    for parameter in stock.parameters():
        parameter.data += torch.randn_like(parameter) * 0.15
    return stock.to(DEVICE)


def pair(name="BertForSequenceClassification", **changes):
    """transformers' model and a fused copy."""
    stock = stock_model(name, **changes)
    return stock, fastbert.fuse(copy.deepcopy(stock))


def batch(name="BertForSequenceClassification", mask="right"):
    """Some labels lie on padding. Both families' pad tokens lie in the text, and other tokens under the mask."""
    inputs = {
        "input_ids": torch.randint(50, (4, 7)),
        "attention_mask": torch.tensor([[int(bit) for bit in row] for row in MASKS[mask]]),
        "token_type_ids": torch.randint(2, (4, 7)),
    }
    inputs["input_ids"][0, 3:5] = torch.tensor([0, 1])
    some = (torch.arange(28) % 3 == 0).view(4, 7)
    if "Choice" in name:
        inputs = {key: value.view(2, 2, 7) for key, value in inputs.items()} | {"labels": torch.tensor([1, 0])}
    elif "Question" in name:
        inputs |= {"start_positions": torch.tensor([2, 0, 0, 9]), "end_positions": torch.tensor([6, 4, 0, 3])}
    elif name == "ElectraForPreTraining":
        inputs["labels"] = some.long()
    elif name.endswith(("MaskedLM", "PreTraining", "TokenClassification")):
        inputs["labels"] = torch.randint(2 if "Token" in name else 50, (4, 7)).where(some, -100)
    elif not name.endswith("Model"):
        inputs["labels"] = torch.tensor([0, 1, 1, 0])
    if name in ("BertForPreTraining", "ErnieForPreTraining"):
        inputs["next_sentence_label"] = torch.tensor([0, 1, 1, 0])
    return {key: value.to(DEVICE) for key, value in inputs.items()}


def without(inputs, *names):
    return {key: value for key, value in inputs.items() if key not in names}


def as_skipped(output, inputs):
    """transformers' output, changed at padded positions as the docs state for `skip_padding`."""
    real = inputs["attention_mask"].bool().flatten(0, -2)
    found, shown = dict(output), real.clone()
    if "labels" in inputs and inputs["labels"].shape == real.shape:
        shown |= inputs["labels"] != -100
    if "last_hidden_state" in found:
        found["last_hidden_state"] = found["last_hidden_state"] * real[..., None]
    if "hidden_states" in found:
        found["hidden_states"] = tuple(state * real[..., None] for state in found["hidden_states"])
    for key in {"logits", "prediction_logits"} & found.keys():
        found[key] = found[key] * shown[..., None] if found[key].ndim == 3 else found[key]
    if "start_logits" in found:
        length = real.shape[1]
        targets = {
            side: inputs[key].clamp(0, length) for side in ("start", "end") if (key := f"{side}_positions") in inputs
        }
        for target in targets.values():
            shown |= F.one_hot(target, length + 1)[:, :length].bool()
        for key in ("start_logits", "end_logits"):
            found[key] = found[key].masked_fill(~shown, torch.finfo(found[key].dtype).min)
        if targets:
            found["loss"] = (
                sum(
                    F.cross_entropy(found[f"{side}_logits"], target, ignore_index=length)
                    for side, target in targets.items()
                )
                / 2
            )
    return found


def results(model, inputs, adjust=False):
    """Outputs by name, and the gradient of every parameter that gets one. Logits that training skips stay unread."""
    model.zero_grad()
    output = model(**inputs)
    found = {key: value for key, value in output.items() if isinstance(value, torch.Tensor | tuple)}
    found = as_skipped(found, inputs) if adjust else found
    loss = found.get("loss")
    if loss is None:
        loss = sum(value.float().sin().mean() for value in found.values() if torch.is_tensor(value))
    loss.backward()
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(stock, fused, inputs, skipped=False):
    expected, found = results(stock, inputs, skipped), results(fused, inputs)
    if fused.training and "labels" in inputs and getattr(fused, "output_logits", None) is False:
        logits = "prediction_logits" if "prediction_logits" in expected else "logits"
        expected = expected if logits in found else without(expected, logits)
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def matmul_rows(function):
    """How many rows went through the feed-forward blocks' first matmul, on the PyTorch backend."""

    class Counter(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if op in (torch.ops.aten.addmm.default, torch.ops.aten.linear.default) and out.shape[-1] == 48:
                self.rows += out.numel() // 48
            return out

    with pytest.MonkeyPatch.context() as patch, Counter() as counter:
        patch.setenv("FASTBERT_BACKEND", "torch")
        function()
    return counter.rows


def trainer(model, name, folder, **options):
    """One step of plain gradient descent on the four examples of a batch: Adam would hide a wrong scale."""
    torch.manual_seed(2)
    inputs = batch(name)
    examples = [{key: value[row].cpu() for key, value in inputs.items()} for row in range(4)]
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": DEVICE.type == "cpu"}
    step = {"max_steps": 1, "max_grad_norm": 0, "optim": "sgd", "learning_rate": 0.5}
    arguments = transformers.TrainingArguments(folder, **step | quiet | options)
    return transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)
