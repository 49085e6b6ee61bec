"""Captured steps against uncaptured ones. Most use the PyTorch backend, which the null GPU computes quickly."""

import gc
import logging
import weakref

import numpy as np
import pytest
import torch

from fastbert.cli import main
from fastbert.errors import InputError
from fastbert.infer.runner import Runner
from fastbert.model.bert import encode
from fastbert.tasks.pretraining import loss_sums
from fastbert.train import graphs, optimizer
from fastbert.train.ranks import join_ranks
from tests.pretraining import small_model
from tests.train.conftest import logged, weights
from tests.train.stages import OPEN, SOURCE, assert_follows, new_engine, plain_loop, take_step

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def references(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    monkeypatch.setattr(logging.getLogger("fastbert"), "propagate", True)


def trusted(kept):
    return [graph for graph in kept.graphs.values() if graph.trusted]


def train(engine, steps, size, evaluate=False):
    """Steps that come again make graphs of several sizes, each replayed after the others have run."""
    figures = []
    for turn, step in enumerate(steps):
        torch.manual_seed(turn)
        figures.append(take_step(engine, step, size, rate=1e-3 * (turn + 1)))
        if evaluate and turn == 3:
            figures.append(engine.apply(loss_sums, SOURCE.batch(range(2))).tolist())
    return torch.tensor(figures), engine.optimizer.collect("master")


def pair(**options):
    """Both round their batches up, so that they sum in the same order."""
    captured, plain = (new_engine(cuda_graphs="auto", layers=1, **options) for _ in range(2))
    plain.pass_graphs = plain.update_graphs = None
    return captured, plain


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=1e-4, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(("micro_size", "zero"), [(1, None), (2, 2)])
def test_captured_training_equals_uncaptured_training(micro_size, zero):
    """With changing lengths and rates, dropout, and evaluation in between."""
    captured, plain = pair(micro_size=micro_size, batch_size=2, dropout=0.1, zero=zero)
    steps = [0, 1, 0, 1, 1, 0]
    assert_same(train(captured, steps, 2, evaluate=True), train(plain, steps, 2, evaluate=True))
    assert len(trusted(captured.pass_graphs)) > 1 and trusted(captured.update_graphs)


def test_captured_kernels_give_the_same_bits(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    captured, plain = pair(batch_size=1, dropout=0.1, precision="bf16")
    torch.testing.assert_close(train(captured, [2] * 3, 1), train(plain, [2] * 3, 1), rtol=0, atol=0)
    assert trusted(captured.pass_graphs) and trusted(captured.update_graphs)


def test_one_graph_replayed_twice_in_a_step_adds_both_gradients():
    captured, plain = pair(micro_size=2, batch_size=4)
    first = SOURCE.batch(range(2)).rounded_up()
    batches = [first, first.map(lambda x: x % 50 if x is first.input_ids else x)]
    for _ in range(2):
        assert_same(*((engine.step(batches, 1e-3), engine.grad_norm) for engine in (captured, plain)))
    assert len(trusted(captured.pass_graphs)) == 1


def test_captured_training_follows_transformers():
    assert_follows(new_engine(1, 3, layers=1, cuda_graphs=True), plain_loop("adamw", 3, 3, layers=1), 2e-5, 3)


def test_replays_draw_new_masks():
    engine = new_engine(batch_size=2, dropout=0.1, layers=1, cuda_graphs="auto")
    losses = [take_step(engine, 0, 2, rate=0.0)[0] for _ in range(5)]
    assert trusted(engine.pass_graphs) and len(set(losses)) == 5


def test_the_loss_scale_changes_under_graphs(monkeypatch):
    monkeypatch.setattr(optimizer, "LOSS_SCALE_WINDOW", 2)
    results = []
    for engine in (engines := pair(batch_size=2, precision="fp16")):
        scale = engine.optimizer.counters["loss_scale"].fill_(64)
        before = train(engine, [0] * 4, 2)
        assert scale == 256
        scale.fill_(2.0**24)
        results.append((before, train(engine, [0] * 2, 2), scale))
    assert trusted(engines[0].update_graphs) and results[0][2] == 2.0**22
    torch.testing.assert_close(*results, rtol=2e-3, atol=1e-4, equal_nan=True)


def test_a_captured_run_resumes_bit_for_bit(command, stop_at, tmp_path, capsys):
    options = {"batch_size": 2, "seq_len": 16, "nsp": False, "eval_count": 2}
    main(command("whole", **options))
    assert "CUDA graphs" in (said := capsys.readouterr().err) and "without CUDA graphs" not in said
    stop_at(command(**options), 4)
    main(command(**options))
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert logged(tmp_path / "run") == logged(tmp_path / "whole")


def frozen_scalar(monkeypatch):
    """A value that the host works out in each call."""
    return lambda model, batch: loss_sums(model, batch) * (1 + torch.cuda.initial_seed())


def stale_input(monkeypatch):
    replay = graphs._Graph.replay
    monkeypatch.setattr(graphs._Graph, "replay", lambda graph, inputs: replay(graph, [graph.inputs[0], *inputs[1:]]))
    return loss_sums


def lost_bias_gradient(monkeypatch):
    def loss(model, batch):
        if torch.cuda.is_current_stream_capturing():
            model.cls.seq_relationship.bias = model.cls.seq_relationship.bias.detach()
        return loss_sums(model, batch)

    return loss


def wait_for_the_device(monkeypatch):
    return lambda model, batch: loss_sums(model, batch) * bool(batch.input_ids.any())


@pytest.mark.parametrize("fault", [frozen_scalar, stale_input, lost_bias_gradient, wait_for_the_device])
def test_a_faulty_graph_is_never_trusted_and_the_run_goes_on(fault, monkeypatch, caplog):
    captured, plain = pair(batch_size=2, dropout=0.1)
    captured.loss_sums = plain.loss_sums = fault(monkeypatch)
    first = SOURCE.batch(range(2)).rounded_up()
    for turn in range(3):
        batch, figures = first.map(lambda x, turn=turn: (x + turn) % 50 if x is first.input_ids else x), []
        for engine in (captured, plain):
            torch.manual_seed(turn)
            figures.append((engine.step([batch], 1e-3 / (1 + turn)), engine.grad_norm))
        assert_same(*figures)
    reason = "its capture failed" if fault is wait_for_the_device else "a replay gave other values"
    assert caplog.text.count(f"training runs without CUDA graphs from here on, since {reason}") == 1
    # A stale first input is the optimizer's rate too.
    assert not captured.pass_graphs.graphs and bool(trusted(captured.update_graphs)) == (fault is not stale_input)


def test_a_frozen_rate_is_caught_although_the_rate_was_flat_at_the_check(monkeypatch, caplog):
    monkeypatch.setattr(
        optimizer.Optimizer, "step", lambda own, lr, step=optimizer.Optimizer.step: step(own, frozen(lr))
    )

    def frozen(lr):
        return torch.full_like(lr, 1e-3) if torch.cuda.is_current_stream_capturing() else lr

    found = []
    for engine in pair(batch_size=2):
        for rate in (1e-3, 1e-3, 1e-3, 5e-4, 1e-4):
            take_step(engine, 0, 2, rate)
        found.append(engine.optimizer.collect("master"))
    assert_same(*found)
    assert "the optimizer runs without CUDA graphs from here on" in caplog.text


def test_a_closed_engines_graphs_are_gone_before_the_collector_comes(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    engine = new_engine(batch_size=2, layers=1, cuda_graphs=True, zero=2)
    take_step(engine, 0, 2)
    kept = [weakref.ref(x.graph) for own in (engine.pass_graphs, engine.update_graphs) for x in own.graphs.values()]
    OPEN.pop().close()
    assert len(kept) == 2 and not any(graph() for graph in kept)


def test_a_graph_that_only_the_collector_can_free_spoils_no_capture():
    def work(x):
        if torch.cuda.is_current_stream_capturing():
            old.clear()
            # Enough new objects to set off a collection of every age.
            [[] for _ in range(1_000_000)]
        return x + 1

    x = torch.ones(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x + 1
    cycle = [graph]
    cycle.append(cycle)
    old, new = [cycle], graphs.Graphs("test", x.device, checked=False)
    del graph, cycle
    assert [new(None, work, x).item() for _ in range(2)] == [2, 2] and new.graphs
    gc.collect()


def test_forced_graphs_that_cannot_be_captured_are_named(monkeypatch):
    engine = new_engine(batch_size=2, cuda_graphs=True)
    engine.loss_sums = wait_for_the_device(monkeypatch)
    with pytest.raises(InputError, match="--cuda_graphs true: training cannot be captured"):
        train(engine, [0], 2)


def test_graphs_give_way_when_memory_runs_out(caplog):
    def greedy(model, batch):
        sums = loss_sums(model, batch)
        if len(batch.input_ids) != size and captured.pass_graphs.on:
            torch.empty(1 << 50, device="cuda")
        return sums

    captured, plain = pair(batch_size=2, dropout=0.1)
    captured.loss_sums, size = greedy, len(SOURCE.batch(range(2)).rounded_up().input_ids)
    assert_same(train(captured, [0, 1], 2), train(plain, [0, 1], 2))
    assert "they left too little memory" in caplog.text


def test_inference_replays_one_graph_for_batches_of_about_one_size():
    def first_rows(model, batch):
        return encode(model.base_model, batch.tokens, batch.rows)[batch.cu_read_rows[:-1]]

    captured, plain = (Runner(small_model(), join_ranks(), "fp32", choice) for choice in ("auto", False))
    for order in ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 0, 4, 1, 3]):
        batch = SOURCE.batch(np.array(order))
        assert_same(captured(first_rows, batch)[:5], plain(first_rows, batch))
    assert len(trusted(captured.graphs)) == 1
