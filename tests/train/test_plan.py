"""The automatic pass size against torch's real allocator, on null GPUs of several sizes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import BertForPreTraining

from fastbert.model.loading import sized_config
from fastbert.train import plan
from fastbert.train.plan import Load, plan_training
from fastbert.train.ranks import Ranks
from fastbert.train.settings import EngineSettings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def planned(monkeypatch):
    """The plan for a size of BERT at length 512 on cards of so many GB."""
    monkeypatch.setattr(plan, "backend_for", lambda device: "triton")
    monkeypatch.setattr(plan, "runs_fused", lambda device: True)
    monkeypatch.setattr(plan, "from_ampere_on", lambda device: True)

    def make(size, memory, ranks=1, length=512, traffic=0, **options):
        monkeypatch.setattr(plan, "usable_memory", lambda ranks: memory * 1e9)
        with torch.device("meta"):
            model = BertForPreTraining(sized_config(size))
        settings = EngineSettings(**{"batch_size": 64 * ranks, "precision": "bf16"} | options)
        return plan_training(
            model, settings, Ranks(0, ranks, torch.device("cuda"), ranks > 1), Load(512, length, 0.15), 20_000, traffic
        )

    return make


def test_less_is_saved_before_a_step_is_split(planned):
    plans = [planned("base", memory) for memory in (70, 12, 6)]
    assert [(found.passes, found.recompute) for found in plans[:2]] == [(1, False), (1, True)] and plans[2].passes > 1
    assert planned("base", 1, micro_batch_size=32).passes == 2


def test_graphs_are_for_small_passes_that_leave_room(planned):
    assert planned("base", 70, length=50).graphs and not planned("base", 70).graphs
    assert not planned("base", 16, length=50).graphs
    for options in ({"cuda_graphs": False}, {"zero": 3}, {"activation_checkpointing": True}):
        assert not planned("base", 70, length=50, **options).graphs


def test_graphs_stay_off_where_the_traffic_that_they_expose_costs_more_than_they_save(planned):
    """At 6,400 tokens a pass the device waits for as long as 13,600 would take."""
    assert [planned("base", 70, ranks=8, length=100, traffic=x).graphs for x in (13_000, 14_000)] == [True, False]


def test_deepspeed_is_for_the_launcher_and_reduces_each_pass_only_where_memory_is_short(planned):
    alone, roomy, short = planned("large", 70), planned("large", 70, ranks=8), planned("large", 4, ranks=8)
    assert (alone.zero, roomy.zero, roomy.whole_gradients, short.whole_gradients) == (None, 2, True, False)
    assert planned("large", 4, ranks=8, zero=1).whole_gradients


def peak(size, length, batch_size, graphs):
    """Three steps of full rows, in a process on the null GPU."""
    import numpy as np

    from fastbert.data.sampling.stream import MaskedExamples
    from fastbert.tasks.pretraining import loss_sums, to_batch
    from fastbert.train.engine import Engine
    from fastbert.train.optimizer import Optimizer
    from fastbert.train.ranks import join_ranks

    # No value matters here, and copying gigabytes of them would take most of the time.
    Optimizer.distribute = lambda *_: None
    with torch.device("meta"):
        model = BertForPreTraining(sized_config(size))
    ranks, settings = join_ranks(), EngineSettings(batch_size=batch_size, cuda_graphs=graphs)
    found = plan_training(model, settings, ranks, Load(length, length, 0.15), 20_000)
    model.to_empty(device="cpu").tie_weights()
    engine = Engine(model, loss_sums, settings, ranks, found)
    for shorter in (0, 0, length // 8, length // 4, 0):
        lengths = np.full(found.micro_size, length - shorter)
        ids, rows = np.ones(lengths.sum(), int), np.arange(0.15 * lengths.sum()).astype(int) * 6
        batch = to_batch(MaskedExamples(ids, ids, lengths, rows, ids[rows], lengths * 0))
        engine.step([batch.rounded_up() if found.graphs else batch] * min(found.passes, 2), 0.0)
    share = torch.cuda.max_memory_allocated() / torch.cuda.get_device_properties(0).total_memory
    return {"share": share, "dtype": str(found.dtype), "graphs": bool(engine.pass_graphs and engine.pass_graphs.graphs)}


@pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="starts null GPUs of its own")
@pytest.mark.parametrize(
    ("card", "memory", "arguments"),
    [
        ("a100", 11.6, ["large", 512, 256, "auto"]),
        ("a100", 23.5, ["base", 512, 256, True]),
        ("t4", 14.5, ["base", 512, 256, "auto"]),
    ],
    ids=["large on 12 GB", "base with graphs on 24 GB", "base on a T4"],
)
def test_the_default_pass_fits_and_is_not_timid(card, memory, arguments):
    script = f"import json; from tests.train.test_plan import peak; print(json.dumps(peak(*{arguments})))"
    null_gpu = [
        sys.executable,
        "tests/null_gpu/run.py",
        f"--card={card}",
        f"--memory={memory}",
        "--zeros",
        "--no-compile",
    ]
    done = subprocess.run([*null_gpu, sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert found["share"] > (0.25 if arguments[3] is True else 0.55) and found["graphs"] == (arguments[3] is True), (
        found
    )
    assert (found["dtype"], done.stderr.count("older than Ampere")) == (
        ("torch.float16", 1) if card == "t4" else ("torch.bfloat16", 0)
    )
