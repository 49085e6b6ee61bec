import numpy as np
import pytest
import torch

from benchmarks import step
from benchmarks.batches import draw_examples, new_model
from benchmarks.plans import SYSTEMS
from benchmarks.systems import ours, stock, tuned
from benchmarks.timing import ON_GPU
from benchmarks.workloads import HEADLINE, Workload

ONCE = "--batches 1 --rounds 1 --compile_modes default"


def test_all_four_systems_run_on_the_same_tokens(bench, traced_only, capsys):
    result = bench(f"step --workloads tiny-ragged-b2 {ONCE}")
    assert {"device", "commit", "versions", "method", "ceilings"} <= result.keys()
    assert [(row["workload"], row["system"]) for row in result["rows"]] == [("tiny-ragged-b2", s) for s in SYSTEMS]
    tokens = draw_examples(Workload.named("tiny-ragged-b2"), 0).lengths.sum()
    assert [row["tokens_per_s"] * row["step_seconds"] for row in result["rows"]] == pytest.approx([tokens] * 4)
    assert [row["compile_mode"] for row in result["rows"]] == [None, None, "default", "default"]
    assert all(row["peak_bytes"] > 0 for row in result["rows"])
    assert f"{result['rows'][0]['tokens_per_s']:,.0f}" in capsys.readouterr().out


def test_fine_tuning_and_the_drop_in(bench):
    pytest.importorskip("accelerate")
    result = bench(f"step --workloads finetune-2-tiny dropin-ragged-tiny-b1 --systems fastbert eager {ONCE}")
    assert [row.get("error") for row in result["rows"]] == [None] * 4


def test_a_system_with_another_loss_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(tuned, "encode_layer", lambda layer, x, *rest: x.roll(1, 1))
    (row,) = bench(f"step --workloads tiny-16-b2 --systems tuned {ONCE}")["rows"]
    assert "its loss with dropout off is" in row["error"] and "tokens_per_s" not in row


@pytest.mark.skipif(ON_GPU, reason="compares in fp32")
@pytest.mark.parametrize("name", ["tiny-16-b3", "finetune-3-tiny"])
def test_every_system_trains_by_the_same_recipe(name):
    workload = Workload.named(name)
    examples = [draw_examples(workload, 0)]

    def loss_after_training(system_class, *options):
        model = new_model(workload)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        system = system_class(model, workload, *options)
        with torch.compiler.set_stance("force_eager"):
            return system.train(system.prepare(examples), 3, lambda: None)

    expected = loss_after_training(stock.Eager)
    assert expected < step.fp32_loss(new_model(workload), examples[0]) - 0.01
    for system in [(stock.Compiled, "default"), (tuned.Tuned, "default"), (ours.OnEngine,), (ours.WithoutDeepSpeed,)]:
        assert loss_after_training(*system) == pytest.approx(expected, abs=1e-4), system


def test_the_headline_workloads_are_what_the_docs_say():
    sizes = [(w.size, w.sequences, w.shortest, w.longest) for w in map(Workload.named, HEADLINE)]
    full = [("base", 256, 128, 128), ("base", 64, 512, 512), ("large", 64, 512, 512)]
    assert sizes == [*full, ("base", 64, 16, 512), ("base", 32, 19, 103), ("base", 64, 16, 512)]
    examples = draw_examples(Workload.named("base-ragged"), 0)
    assert len(np.unique(examples.label_rows)) / examples.lengths.sum() == pytest.approx(0.15, abs=0.002)
