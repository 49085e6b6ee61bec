"""Checks the engine against a plain loop at every stage. Under the launcher, it does so on several ranks."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastbert.errors import InputError
from fastbert.tasks.pretraining import loss_sums
from fastbert.train.engine import Engine
from fastbert.train.feed import make_share
from fastbert.train.ranks import join_ranks
from fastbert.train.settings import EngineSettings
from tests.optimizers import Lamb
from tests.pretraining import RandomSource, padded, small_model

SOURCE, BATCH, RATE = RandomSource(), 7, 1e-3


def numbers(step, size=BATCH):
    return np.arange(step * size, (step + 1) * size)


def plain_loop(optimizer, steps, size=BATCH):
    """Losses with gradient norms, and weight changes, from transformers' BERT in float64."""
    model, figures = small_model().double(), []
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
    return torch.tensor(figures), changes(model)


def changes(model):
    before = dict(small_model().named_parameters())
    return {name: (after - before[name]).detach().float() for name, after in model.named_parameters()}


def new_engine(micro_size=BATCH, batch_size=BATCH, **options):
    settings = EngineSettings(batch_size=batch_size, **{"precision": "fp32"} | options)
    # DeepSpeed refuses fp16 on most CPUs, though PyTorch can run it there.
    from fastbert.train.zero import get_accelerator

    if options.get("precision") == "fp16":
        get_accelerator().is_fp16_supported = lambda: True
    return Engine(small_model(), loss_sums, settings, join_ranks(), micro_size)


def take_step(engine, step, size=BATCH, rounded=False):
    share = make_share(SOURCE, numbers(step, size), engine.ranks, engine.passes, rounded)
    return [engine.ranks.sum(engine.step(share.batches, RATE)).sum().item(), engine.grad_norm.item()]


def assert_follows(engine, expected, tolerance, size=BATCH, rounded=False):
    figures, expected_changes = expected
    ours = torch.tensor([take_step(engine, step, size, rounded) for step in range(len(figures))])
    torch.testing.assert_close(ours, figures, rtol=tolerance, atol=0)
    if model := engine.export():
        # Adam scales noise up to a full step where the true gradient is zero, as it is for the keys' bias.
        pairs = {
            name: (ours, expected_changes[name]) for name, ours in changes(model).items() if "key.bias" not in name
        }
        if engine.optimizer.shards[0].weights.dtype != torch.float32:
            # Rounding flips the sign of a few tiny gradients, and so of a whole step: too much for a short vector.
            pairs = {"all": [torch.cat([x.flatten() for x in side]) for side in zip(*pairs.values(), strict=True)]}
        for name, (change, expected_change) in pairs.items():
            assert (change - expected_change).norm() <= 20 * tolerance * expected_change.norm(), name


def check_stage(zero):
    for optimizer in ("adamw", "lamb"):
        expected = plain_loop(optimizer, steps=2)
        # At one sequence a pass, two or three ranks are left with empty hands.
        for micro_size, recompute in ((BATCH, False), (1, optimizer == "lamb")):
            options = {"zero": zero, "optimizer": optimizer, "activation_checkpointing": recompute}
            assert_follows(new_engine(micro_size, **options), expected, 2e-5)
    for (precision, tolerance), micro_size in itertools.product((("bf16", 1e-2), ("fp16", 2e-3)), (BATCH, 2)):
        engine = new_engine(micro_size, zero=zero, precision=precision, optimizer="lamb")
        engine.optimizer.counters["loss_scale"].clamp_(max=1024)
        assert_follows(engine, expected, tolerance)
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
    assert_follows(engine, plain_loop("adamw", steps=1), 2e-5)


def check_zero_3_frees_a_layers_weights_after_forward():
    """On one rank the gathered weights are the shard itself, so this needs several."""
    engine, gathered = new_engine(zero=3), []
    layer = engine.optimizer.units[1]
    layer.register_forward_pre_hook(lambda *_: gathered.append(StorageWeakRef(layer.flat.untyped_storage())))
    loss = engine.zero.engine(loss_sums, SOURCE.batch(range(2)).to(engine.ranks.device))
    assert loss.requires_grad and gathered[0].expired()


def check_reduction_overlaps_backward(zero):
    engine, calls, when_backward_ends = new_engine(zero=zero, precision="bf16"), [], []
    all_reduce = torch.distributed.all_reduce
    engine.optimizer.units[0].flat.register_hook(lambda _: when_backward_ends.extend(calls))
    with mock.patch(
        "torch.distributed.all_reduce", lambda *x, **k: calls.append(k.get("tensor", *x[:1])) or all_reduce(*x, **k)
    ):
        take_step(engine, 0)
    assert any(tensor.numel() == engine.optimizer.units[-1].size for tensor in when_backward_ends)


def check_apex_lamb_is_refused_on_shards():
    with pytest.raises(InputError, match="use --zero 0"):
        new_engine(apex=True, optimizer="lamb")


if __name__ == "__main__":
    check_apex_lamb_is_refused_on_shards()
    for stage in range(4):
        check_stage(stage)
    check_reduction_overlaps_backward(1)
    check_reduction_overlaps_backward(2)
    check_zero_3_frees_a_layers_weights_after_forward()
    print("all stages agree")
