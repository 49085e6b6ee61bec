"""The path of the commands: stock models of each family, run through the packed encoder and heads."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastbert.errors import InputError
from fastbert.model import bert, loading
from fastbert.model.batch import Batch
from fastbert.model.bert import encode
from fastbert.model.families import FAMILIES, output_layer
from tests import DEVICE
from tests.hf.models import stock_model

every_family = pytest.mark.parametrize("family", [family.name for family in FAMILIES.values()])
LENGTHS = np.array([7, 3, 7])


def inputs_for(model):
    """The same tokens padded and packed. One pad token lies inside a text, and slack follows the last."""
    real = torch.arange(7) < torch.tensor(LENGTHS)[:, None]
    ids = torch.randint(2, 50, (3, 7)).where(real, model.config.pad_token_id)
    ids[0, 2] = model.config.pad_token_id
    types = torch.randint(1 + loading.has_segments(model.config), (3, 7))
    batch = Batch.pack(ids[real].numpy(), types[real].numpy(), LENGTHS, counts=()).rounded_up()
    assert len(batch.input_ids) > LENGTHS.sum()
    padded = {"input_ids": ids, "attention_mask": real, "token_type_ids": types}
    return {name: value.to(DEVICE) for name, value in padded.items()}, batch.to(DEVICE)


@every_family
def test_masked_lm_loss_and_gradients(backend, family):
    model = stock_model(f"{family}ForMaskedLM", num_hidden_layers=1)
    padded, batch = inputs_for(model)
    labels = torch.randint(50, (LENGTHS.sum(),), device=DEVICE)
    expected = F.cross_entropy(model(**padded).logits[padded["attention_mask"]], labels, reduction="sum")
    found = bert.masked_lm_loss_sum(model, encode(model.base_model, batch.tokens)[: len(labels)], labels)
    results = ([loss, *torch.autograd.grad(loss, model.parameters())] for loss in (found, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@every_family
def test_heads(family):
    def run(head):
        model = stock_model(f"{family}For{head}")
        padded, batch = inputs_for(model)
        rows, real = encode(model.base_model, batch.tokens)[: LENGTHS.sum()], padded["attention_mask"]
        output = model(**{name: value[None] if "Choice" in head else value for name, value in padded.items()})
        return model, rows, rows[batch.cu_seqlens[:-1]], output, real

    for head in ("SequenceClassification", "MultipleChoice"):
        model, _, firsts, output, _ = run(head)
        torch.testing.assert_close(bert.sequence_logits(model, firsts).flatten(), output.logits.flatten())
        loading.reset_head(model)
        assert bert.sequence_logits(model, firsts).abs().max() < 0.5 and not output_layer(model).bias.any()
    for head, logits in (("TokenClassification", bert.token_logits), ("MaskedLM", bert.masked_lm_logits)):
        model, rows, _, output, real = run(head)
        torch.testing.assert_close(logits(model, rows), output.logits[real])
    model, rows, _, output, real = run("QuestionAnswering")
    torch.testing.assert_close(bert.span_logits(model, rows), torch.stack(output[:2], -1)[real])
    if loading.has_next_sentence(model.config):
        model, _, firsts, output, _ = run("PreTraining")
        torch.testing.assert_close(bert.next_sentence_logits(model, firsts), output.seq_relationship_logits)


@every_family
def test_loading_names_what_a_checkpoint_lacks(family, tmp_path):
    stock_model(f"{family}ForTokenClassification").save_pretrained(tmp_path)
    config = loading.load_config(str(tmp_path))
    loading.set_dropout(config, 0.25)
    model, fresh = loading.load_model(loading.model_class(config, "PreTraining"), str(tmp_path), config)
    assert loading.saved_head(config) == "TokenClassification" and not model.use_kernels
    assert any(key.startswith(loading.masked_lm_prefixes(model)) for key in fresh)
    assert any(key.startswith(loading.next_sentence_prefixes(model)) for key in fresh) == (family in ("Bert", "Ernie"))
    assert {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)} == {0.25}

    longest = torch.full((1, loading.usable_positions(config)), 5)
    model(longest)
    with pytest.raises((IndexError, RuntimeError)):
        model(F.pad(longest, (0, 1), value=5))
    deeper = loading.load_config(str(tmp_path), num_hidden_layers=3, n_layers=3)
    with pytest.raises(InputError, match="lacks 16 of the encoder's weights"):
        loading.load_model(loading.model_class(deeper, None), str(tmp_path), deeper)
