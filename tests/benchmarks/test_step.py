import copy

import numpy as np
import pytest
import torch

from benchmarks import step
from benchmarks.batches import draw_examples, new_model
from benchmarks.systems import ours, tuned
from benchmarks.timing import ON_GPU
from benchmarks.workloads import HEADLINE, SYSTEMS, Workload
from fastbert.errors import InputError

ONCE = "--batches 1 --rounds 1 --compile_modes default"


def test_every_system_runs_on_the_same_tokens(bench, traced_only, capsys):
    result = bench(f"step --workloads finetune-2-tiny {ONCE}")
    rows = result["rows"]
    assert {"device", "commit", "versions", "method", "ceilings"} <= result.keys()
    assert [(row["system"], row.get("error")) for row in rows] == [(system, None) for system in SYSTEMS]
    tokens = draw_examples(Workload.named("finetune-2-tiny"), 0).lengths.sum()
    assert [row["tokens_per_s"] * row["step_seconds"] for row in rows] == pytest.approx([tokens] * len(SYSTEMS))
    assert [row["compile_mode"] for row in rows] == [None, None, "default", None, "default"]
    assert all(row["peak_bytes"] > 0 for row in rows)
    assert f"{rows[0]['tokens_per_s']:,.0f}" in capsys.readouterr().out


def test_inference_beside_transformers_and_sentence_transformers(bench):
    rows = bench(f"step --workloads infer-1-tiny embed-ragged-tiny-b3 --systems fastbert eager {ONCE}")["rows"]
    assert [row["tokens_per_s"] > 0 for row in rows] == [True] * 4


@pytest.mark.parametrize(
    ("name", "system"),
    [
        *(("tiny-ragged-b4", system) for system in SYSTEMS),
        ("tiny-16-b4", "tuned"),
        ("dropin-ragged-tiny", "fastbert"),
        ("tiny-16-b4", "fastbert-zero-2"),
    ],
)
def test_every_system_has_transformers_gradients_in_pretraining(name, system):
    workload = Workload.named(name)
    assert step.check(system, new_model(workload), workload) <= step.TOLERANCES["gradient"]


def test_a_step_in_several_passes_has_the_same_gradients(monkeypatch):
    monkeypatch.setattr(ours, "new_system", lambda name, *rest: ours.OnEngine(*rest, micro_batch_size=3))
    workload = Workload.named("tiny-ragged-b4")
    assert step.check("fastbert", new_model(workload), workload) <= step.TOLERANCES["gradient"]


@pytest.mark.parametrize("name", ["tiny-16-b4", "finetune-4-tiny", "embed-ragged-tiny", "infer-1-tiny"])
@pytest.mark.parametrize("layers", [slice(None), slice(1, 2)], ids=["every layer", "one layer"])
def test_zeroed_query_weights_are_caught(name, layers, monkeypatch):
    workload, new_system = Workload.named(name), step.new_system
    if ON_GPU and not workload.trains:
        pytest.skip("two narrow layers move a vector by less than bf16's tolerance")

    def with_no_queries(system, model, *rest):
        for layer in model.base_model.encoder.layer[layers]:
            torch.nn.init.zeros_(layer.attention.self.query.weight)
        return new_system(system, model, *rest)

    monkeypatch.setattr(step, "new_system", with_no_queries)
    # The loss alone must not be what catches it.
    monkeypatch.setitem(step.TOLERANCES, "loss", 1)
    with pytest.raises(InputError, match="in the gradient of" if workload.trains else "in its vectors"):
        step.check("fastbert", new_model(workload), workload)


def test_a_system_with_another_loss_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(tuned, "encode_layer", lambda layer, x, *rest: x.roll(1, 1))
    (row,) = bench(f"step --workloads tiny-16-b2 --systems tuned {ONCE}")["rows"]
    assert "away from transformers" in row["error"] and "tokens_per_s" not in row


@pytest.mark.skipif(ON_GPU, reason="compares in fp32")
def test_every_system_trains_by_the_same_recipe():
    workload = Workload.named("finetune-3-tiny")
    model, examples = step.probe_model(new_model(workload)), [draw_examples(workload, 0)]

    def loss_after(steps, name):
        with step.new_system(name, copy.deepcopy(model), workload) as system, torch.compiler.set_stance("force_eager"):
            return system.run(system.prepare(examples), steps).item()

    expected = loss_after(3, "compiled")
    assert expected < loss_after(1, "compiled") - 0.01
    for name in ("fastbert", "padding-free", "tuned"):
        assert loss_after(3, name) == pytest.approx(expected, abs=1e-4), name


def test_the_headline_workloads_are_what_the_docs_say():
    sizes = [(w.size, w.sequences, w.shortest, w.longest) for w in map(Workload.named, HEADLINE)]
    full = [("base", 256, 128, 128), ("base", 64, 512, 512), ("large", 64, 512, 512)]
    inference = [("base", 1024, 16, 512), ("base", 1, 16, 48)]
    assert sizes == [*full, ("base", 64, 16, 512), ("base", 32, 19, 103), ("base", 64, 16, 512), *inference]
    examples = draw_examples(Workload.named("base-ragged"), 0)
    assert len(np.unique(examples.label_rows)) / examples.lengths.sum() == pytest.approx(0.15, abs=0.002)
