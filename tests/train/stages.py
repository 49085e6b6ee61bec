"""Checks the engine against a plain loop at every stage. Under the launcher, it does so on several ranks."""

import contextlib
import functools
import itertools
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastbert.errors import InputError
from fastbert.tasks.pretraining import loss_sums
from fastbert.train.engine import Engine
from fastbert.train.feed import make_share
from fastbert.train.plan import Load, plan_training
from fastbert.train.ranks import join_ranks
from fastbert.train.settings import EngineSettings
from tests.optimizers import Lamb
from tests.pretraining import RandomSource, padded, small_model

SOURCE, BATCH, RATE = RandomSource(), 7, 1e-3
# A test's engines, which conftest.py closes after it.
OPEN = []


def numbers(step, size=BATCH):
    return np.arange(step * size, (step + 1) * size)


@functools.cache
def plain_loop(optimizer, steps, size=BATCH, layers=2):
    """Losses with gradient norms, weight changes and where no gradient was tiny, from transformers' BERT in float64."""
    model, figures, clear = small_model(num_hidden_layers=layers).double(), [], {}
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    plain = (Lamb if optimizer == "lamb" else torch.optim.AdamW)(groups, lr=RATE, eps=1e-6)
    for step in range(steps):
        model.zero_grad()
        (loss := model(**padded(SOURCE.examples(numbers(step, size)))).loss).backward()
        figures.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        plain.step()
        for name, parameter in model.named_parameters():
            grad = parameter.grad.abs()
            clear[name] = clear.get(name, True) & ((grad >= grad.mean() / 8) | (grad == 0))
    return torch.tensor(figures), changes(model), clear


def changes(model):
    before = dict(small_model(num_hidden_layers=model.config.num_hidden_layers).named_parameters())
    return {name: (after - before[name]).detach().float() for name, after in model.named_parameters()}


def new_engine(micro_size=BATCH, batch_size=BATCH, dropout=0.0, layers=2, plan=(), **options):
    defaults = {"precision": "fp32", "cuda_graphs": False, "micro_batch_size": micro_size}
    settings, ranks, model = (
        EngineSettings(batch_size=batch_size, **defaults | options),
        join_ranks(),
        small_model(dropout, num_hidden_layers=layers),
    )
    planned = replace(plan_training(model, settings, ranks, Load(30, 17, 0.5), graph_tokens=1000), **dict(plan))
    if planned.zero is not None and options.get("precision") == "fp16":
        from fastbert.train.zero import get_accelerator

        # DeepSpeed refuses fp16 on most CPUs, though PyTorch can run it there.
        get_accelerator().is_fp16_supported = lambda: True
    OPEN.append(Engine(model, loss_sums, settings, ranks, planned))
    return OPEN[-1]


def take_step(engine, step, size=BATCH, rate=RATE):
    share = make_share(SOURCE, numbers(step, size), engine.ranks, engine.plan.passes, engine.plan.graphs)
    return [engine.ranks.sum(engine.step(share.batches, rate)).sum().item(), engine.grad_norm.item()]


def assert_follows(engine, expected, tolerance, size=BATCH):
    figures, expected_changes, clear = expected
    ours = torch.tensor([take_step(engine, step, size) for step in range(len(figures))])
    torch.testing.assert_close(ours, figures, rtol=tolerance, atol=0)
    model = engine.export()
    for name, change in changes(model).items() if model else ():
        # Adam scales noise up to a full step where the true gradient is zero, as it is for the keys' bias.
        if "key.bias" in name:
            continue
        wanted = expected_changes[name]
        if engine.plan.dtype != torch.float32:
            # Rounding flips the sign of a few tiny gradients, and so of their whole step.
            assert clear[name].float().mean() > 0.3, name
            change, wanted = change[clear[name]], wanted[clear[name]]
        assert (change - wanted).norm() <= 20 * tolerance * wanted.norm(), name


def check_stage(zero):
    for optimizer, micro_size in itertools.product(("adamw", "lamb"), (BATCH, 1)):
        # At one sequence a pass, two or three ranks are left with no example.
        options = {
            "zero": zero,
            "optimizer": optimizer,
            "activation_checkpointing": (optimizer, micro_size) == ("lamb", 1),
        }
        assert_follows(new_engine(micro_size, **options), plain_loop(optimizer, 2), 2e-5)
    for (precision, tolerance), micro_size in itertools.product((("bf16", 1e-2), ("fp16", 2e-3)), (BATCH, 2)):
        engine = new_engine(micro_size, zero=zero, precision=precision, optimizer="lamb")
        engine.optimizer.counters["loss_scale"].clamp_(max=1024)
        assert_follows(engine, plain_loop("lamb", 2), tolerance)
    check_sums_are_fp32(zero)
    check_a_bad_step_changes_nothing(zero)


def check_sums_are_fp32(zero):
    """In bf16, 1 + 2^-10 is 1."""
    ranks = join_ranks()
    engine, terms = new_engine(1, 4 * ranks.count, zero=zero, precision="bf16"), iter([1.0, *[2.0**-10] * 3])

    def one_weight(model, batch):
        value = model.cls.seq_relationship.bias[0].float() * next(terms) * 4 * ranks.count
        return torch.stack([loss_sums(model, batch)[0] * 0, value])

    engine.loss_sums = one_weight
    assert take_step(engine, 0, 4 * ranks.count)[1] == pytest.approx(ranks.count * (1 + 3 * 2.0**-10), rel=1e-6)


def check_a_bad_step_changes_nothing(zero):
    engine = new_engine(2, zero=zero)
    on_last_rank = torch.nan if engine.ranks.rank == engine.ranks.count - 1 else 1.0
    engine.loss_sums = lambda model, batch: loss_sums(model, batch) * on_last_rank
    assert np.isnan(take_step(engine, 5)[1])
    engine.loss_sums = loss_sums
    assert_follows(engine, plain_loop("adamw", 1), 2e-5)


def check_zero_3_frees_a_layers_weights_after_forward():
    """On one rank the gathered weights are the shard itself, so this needs several."""
    engine, gathered = new_engine(zero=3), []
    layer = engine.optimizer.units[1]
    layer.register_forward_pre_hook(lambda *_: gathered.append(StorageWeakRef(layer.flat.untyped_storage())))
    loss = engine.partition.engine(loss_sums, SOURCE.batch(range(2)).to(engine.ranks.device))
    assert loss.requires_grad and gathered[0].expired()


@contextlib.contextmanager
def collectives():
    """The name and the bytes of each, a reduce-scatter's being those of its input."""
    from deepspeed import comm

    calls = []

    def noting(name):
        real = getattr(comm, name)
        return mock.patch.object(comm, name, lambda *x, **k: calls.append((name, x[-1].nbytes)) or real(*x, **k))

    with noting("all_reduce"), noting("reduce_scatter_tensor"):
        yield calls


def check_gradients_are_scattered_once_a_step_during_backward(zero):
    ranks = join_ranks().count
    engine, before_the_embeddings = new_engine(1, 4 * ranks, zero=zero), []
    units = engine.model.units
    with collectives() as calls:
        send = units[0].sink.on_written
        units[0].sink.on_written = lambda: before_the_embeddings.append(len(calls)) or send()
        assert_follows(engine, plain_loop("adamw", 1, 4 * ranks), 2e-5, 4 * ranks)
    assert calls == [("reduce_scatter_tensor", 4 * unit.size) for unit in units[::-1]]
    assert before_the_embeddings == [0, 0, 0, 2]


def check_short_memory_reduces_each_pass():
    engine = new_engine(1, zero=2, plan={"whole_gradients": False}, layers=3)
    assert len({buffer.data_ptr() for buffer in engine.partition.buffers[1:]}) == 2
    assert_follows(engine, plain_loop("adamw", 2, layers=3), 2e-5)


def check_gradients_can_be_sent_in_bf16():
    with tempfile.NamedTemporaryFile("w") as file, collectives() as calls:
        print(
            '{"communication_data_type": "bf16", "zero_optimization": {"overlap_comm": false}}', file=file, flush=True
        )
        engine = new_engine(2, deepspeed_config=file.name, precision="bf16", optimizer="lamb")
        assert_follows(engine, plain_loop("lamb", 2), 1e-2)
    assert calls[0] == ("reduce_scatter_tensor", 2 * engine.model.units[-1].size)


def check_apex_lamb_is_refused_on_shards():
    with pytest.raises(InputError, match="use --zero 0"):
        new_engine(apex=True, optimizer="lamb")


if __name__ == "__main__":
    check_apex_lamb_is_refused_on_shards()
    for stage in range(4):
        check_stage(stage)
    for stage in (1, None):
        check_gradients_are_scattered_once_a_step_during_backward(stage)
    check_short_memory_reduces_each_pass()
    check_gradients_can_be_sent_in_bf16()
    check_zero_3_frees_a_layers_weights_after_forward()
    print("all stages agree")
