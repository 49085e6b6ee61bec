import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, BertForPreTraining

from fastbert.data.sampling.stream import MaskedExamples
from fastbert.model.loading import sized_config
from fastbert.tasks.pretraining import loss_sums, to_batch
from fastbert.train.flat import FlatModel
from fastbert_kernels.layer_norm import launch as layer_norm
from tests import DEVICE, REAL_GPU
from tests.pretraining import RandomSource, padded, small_model


def mean_loss(model, batch):
    return (loss_sums(model, batch.to(DEVICE)) / torch.tensor(batch.counts, device=DEVICE)).sum()


def gradients(model, loss):
    names, parameters = zip(*(x for x in model.named_parameters() if x[1].requires_grad), strict=True)
    return {"loss": loss.detach(), **dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))}


def assert_same_gradients(ours, theirs, tolerance):
    """Each tensor against its own size. The keys' bias has a true gradient of zero, so it has only noise."""
    for name, expected in theirs.items():
        size = theirs[name.replace("key.bias", "query.bias")].norm()
        assert (ours[name] - expected).norm() <= tolerance * size, name


def test_bert_base_matches_transformers_on_a_padded_batch(hub):
    name = hub("google-bert/bert-base-uncased")
    model = BertForPreTraining.from_pretrained(name).to(DEVICE).eval()
    pairs = [("The river floods in spring.", "Farmers plant once the water has gone down."), ("It rained.", "Yes.")]
    encoded = AutoTokenizer.from_pretrained(name)(pairs)
    ids, rows = np.concatenate(encoded["input_ids"]), np.array([2, 9, 13, 19])
    examples = MaskedExamples(
        input_ids=np.where(np.isin(np.arange(len(ids)), rows), 103, ids),
        token_type_ids=np.concatenate(encoded["token_type_ids"]),
        lengths=np.array([len(row) for row in encoded["input_ids"]]),
        label_rows=rows,
        labels=ids[rows],
        next_sentence_label=np.array([0, 1]),
    )
    theirs = gradients(model, model(**padded(examples, DEVICE)).loss)
    assert_same_gradients(gradients(model, mean_loss(model, to_batch(examples))), theirs, 1e-4)


@pytest.mark.parametrize("way", ["through autograd", "into buffers", "with slack", "recomputing", "odd width"])
def test_a_flattened_model_matches_transformers(backend, way):
    model, examples = (
        small_model(hidden_size=12 if way == "odd width" else 32).to(DEVICE),
        RandomSource().examples(range(3)),
    )
    theirs = gradients(model, model(**padded(examples, DEVICE)).loss)
    flat, batch, written = FlatModel(model, ranks=3), to_batch(examples), []
    buffers = [torch.full_like(unit.flat, torch.nan) for unit in flat.units]
    for unit, buffer in zip(flat.units, buffers, strict=True) if way != "through autograd" else ():
        unit.write_gradients_to(buffer, False, lambda unit=unit: written.append(unit))
        unit.recompute = way == "recomputing"
    assert len(batch.rounded_up().input_ids) > len(batch.input_ids)
    loss = flat(mean_loss, batch.rounded_up() if way == "with slack" else batch)
    loss.backward()
    if way == "through autograd":
        buffers = [unit.flat.grad for unit in flat.units]
    else:
        assert written == flat.units[::-1]
    ours = {slot.name: slot.view(grad) for unit, grad in zip(flat.units, buffers, strict=True) for slot in unit.slots}
    assert len(list(flat.parameters())) == 3 and all(slot.start % 8 == 0 for unit in flat.units for slot in unit.slots)
    assert_same_gradients(ours | {"loss": loss}, theirs, 1e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loss_that_encodes_twice_adds_its_gradients(backend, checkpointing):
    def twice(model):
        return sum(mean_loss(model, RandomSource(longest=9).batch(range(number, 3))) for number in range(2))

    model, written = small_model().to(DEVICE), []
    theirs = gradients(model, twice(model))
    model.bert.gradient_checkpointing, flat = checkpointing, FlatModel(model, ranks=1)
    buffers = [torch.full_like(unit.flat, torch.nan) for unit in flat.units]
    for unit, buffer in zip(flat.units, buffers, strict=True):
        unit.write_gradients_to(buffer, False, lambda buffer=buffer: written.append(buffer.clone()))
    for _ in range(2):
        written.clear()
        (loss := flat(twice)).backward()
    # Each is announced once, and only when it is whole.
    units = zip(flat.units, written[::-1], strict=True)
    ours = {slot.name: slot.view(grad) for unit, grad in units for slot in unit.slots}
    assert_same_gradients(ours | {"loss": loss}, theirs, 1e-5)


@pytest.mark.parametrize("way", ["frozen", "tied", "misaligned", "unlike sizes"])
def test_layers_that_differ_follow_the_reference_under_autocast(way, monkeypatch):
    model, found = small_model(num_attention_heads=1).to(DEVICE), []
    first, batch = model.bert.encoder.layer[0], RandomSource(longest=6).batch(range(2))
    if way == "frozen":
        first.attention.self.key.requires_grad_(False), first.output.dense.weight.requires_grad_(False)
    elif way == "tied":
        first.attention.self.value.weight = first.attention.self.query.weight
    elif way == "misaligned":
        first.output.dense.bias.data = torch.randn(33, device=DEVICE)[1:]
    else:
        first.intermediate.dense, first.output.dense = (torch.nn.Linear(*x, device=DEVICE) for x in [(32, 8), (8, 32)])
    for name in ("triton", "torch"):
        monkeypatch.setenv("FASTBERT_BACKEND", name)
        with torch.autocast(DEVICE.type, torch.float16):
            loss = mean_loss(model, batch)
        found.append(gradients(model, loss * 256))
    assert_same_gradients(*found, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_kernel_of_a_step_gives_the_same_bits_on_100_repeats(dtype):
    """The null GPU shuffles blocks and warps, and stops at a race, so one repeat will do there."""
    model = BertForPreTraining(sized_config("base", num_hidden_layers=4)) if REAL_GPU else small_model(dropout=0.1)
    batch = (RandomSource(512, 30_522) if REAL_GPU else RandomSource(12)).batch(range(32 if REAL_GPU else 2))
    model.to(DEVICE, dtype)

    def step():
        torch.manual_seed(0)
        return gradients(model, mean_loss(model, batch))

    first = step()
    for _ in range(100 if REAL_GPU else 1):
        torch.testing.assert_close(step(), first, rtol=0, atol=0)


def test_activation_checkpointing_gives_the_same_gradients_under_dropout(backend):
    model, batch, results = small_model(dropout=0.2).to(DEVICE), RandomSource().batch(range(1)), []
    for model.bert.gradient_checkpointing in (False, True):
        torch.manual_seed(0)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            loss = mean_loss(model, batch)
        results.append((gradients(model, loss), len(saved)))
    (plain, plain_saved), (recomputed, fewer_saved) = results
    assert fewer_saved < plain_saved - 40
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)


def test_half_layers_draw_their_own_masks_and_evaluation_draws_none(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    seeds, arguments = [], layer_norm.dropout_arguments
    monkeypatch.setattr(layer_norm, "dropout_arguments", lambda rate, seed: seeds.append(seed) or arguments(rate, seed))
    model, batch = small_model(dropout=0.1).to(DEVICE), RandomSource(longest=5).batch(range(1))
    mean_loss(model, batch), mean_loss(model.eval(), batch)
    assert len({int(seed[0]) for seed in seeds[:5]}) == 5 and seeds[5:] == [None] * 5


@pytest.mark.parametrize(("size", "count"), [("tiny", 4_385_920), ("base", 109_482_240), ("large", 335_141_888)])
def test_sizes_are_the_published_ones(size, count):
    with torch.device("meta"):
        assert BertForPreTraining(sized_config(size)).bert.num_parameters() == count
