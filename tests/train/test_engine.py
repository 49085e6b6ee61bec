import json
import os
import sys
import types

import numpy as np
import psutil
import pytest
import torch
from transformers import RobertaForSequenceClassification

from fastbert.errors import InputError
from fastbert.model.bert import sequence_logits
from fastbert.tasks.pretraining import loss_sums
from fastbert.train import optimizer
from fastbert.train.feed import split_evenly
from tests import DEVICE
from tests.optimizers import Lamb
from tests.pretraining import small_model
from tests.train.stages import OPEN, SOURCE, assert_follows, check_stage, new_engine, plain_loop, take_step


@pytest.mark.parametrize("zero", [None, 0, 2])
def test_one_rank(zero):
    check_stage(zero)


@pytest.mark.parametrize("zero", range(4))
def test_one_rank_makes_no_collective_and_leaves_nothing_behind(zero, monkeypatch):
    environment, engine = dict(os.environ), new_engine(2, zero=zero)
    with monkeypatch.context() as patch:
        for name in ("allreduce", "reduce", "_reduce_scatter_base", "_allgather_base", "allgather", "broadcast"):
            patch.setattr(torch.distributed.ProcessGroup, name, None)
        assert_follows(engine, plain_loop("adamw", 2), 2e-5)
    OPEN.pop().close()
    assert not torch.distributed.is_initialized() and dict(os.environ) == environment


def test_a_lone_process_needs_no_deepspeed_and_opens_no_port(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    ports = psutil.Process().net_connections()
    take_step(new_engine(), 0)
    assert not torch.distributed.is_initialized() and set(psutil.Process().net_connections()) <= set(ports)


def test_training_follows_transformers_with_torchs_adamw(backend):
    steps, size = (3, 3) if backend == "triton" and DEVICE.type == "cpu" else (50, 7)
    assert_follows(new_engine(batch_size=size), plain_loop("adamw", steps, size), 2e-5, size)


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [None, 2])
def test_offload(zero, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    engine = new_engine(4, zero=zero, offload=True)
    assert all(shard.master.is_pinned() and shard.weights.is_cuda for shard in engine.optimizer.shards)
    assert_follows(engine, plain_loop("adamw", 2), 2e-5)


def test_fp16_halves_its_loss_scale_on_overflow_and_doubles_it_after_clean_steps(monkeypatch):
    monkeypatch.setattr(optimizer, "LOSS_SCALE_WINDOW", 2)
    engine = new_engine(precision="fp16")
    counters = engine.optimizer.counters
    counters["loss_scale"].fill_(2.0**24)
    assert not np.isfinite(take_step(engine, 0)[1]) and counters["loss_scale"] == 2.0**23 and counters["updates"] == 0
    counters["loss_scale"].fill_(64)
    take_step(engine, 0), take_step(engine, 1)
    assert (counters["loss_scale"], counters["updates"], counters["skipped_in_a_row"]) == (128, 2, 0)


def test_ranks_get_about_equal_tokens():
    lengths = np.random.default_rng(0).integers(16, 513, 256)
    parts = split_evenly(lengths, 8)
    totals = [lengths[part].sum() for part in parts]
    assert sorted(np.concatenate(parts)) == list(range(256)) and max(totals) < 1.01 * min(totals)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    engine, batch = new_engine(precision="bf16"), SOURCE.batch(range(7)).map(torch.Tensor.pin_memory)
    engine.step([batch], 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = engine.step([batch], 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


class ApexLike(torch.optim.Optimizer):
    """Keeps its state and its step count where apex does."""

    def __init__(self, groups, betas, eps, max_grad_norm=None):
        super().__init__(groups, {"betas": betas, "eps": eps})
        self.lamb = max_grad_norm == np.inf

    def step(self):
        for group in self.param_groups:
            plain = Lamb([dict(group)], group["lr"], group["eps"], trust=self.lamb)
            for weight in group["params"]:
                plain.state[weight] = group["step"], self.state[weight]["exp_avg"], self.state[weight]["exp_avg_sq"]
            plain.step()
            for weight, (_, mean, variance) in plain.state.items():
                self.state[weight]["exp_avg"].copy_(mean), self.state[weight]["exp_avg_sq"].copy_(variance)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_apex_is_handed_the_right_tensors(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "amp_C", None)
    with pytest.raises(InputError, match="--apex needs NVIDIA's apex"):
        new_engine(apex=True)
    monkeypatch.setitem(sys.modules, "amp_C", types.ModuleType("amp_C"))
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=ApexLike, FusedLAMB=ApexLike))
    engine = new_engine(apex=True, optimizer=name)
    assert_follows(engine, plain_loop(name, 3), 2e-5)
    assert all(shard.variance.any() for shard in engine.optimizer.shards)


@pytest.mark.parametrize("zero", range(4))
def test_a_users_deepspeed_json_is_merged(tmp_path, zero):
    tuning = {"reduce_bucket_size": 2e4, "reduce_scatter": zero < 3, "overlap_comm": True, "sub_group_size": 1000}
    theirs = {"train_batch_size": "auto", "gradient_clipping": 1.0, "wall_clock_breakdown": True, "steps_per_print": 1}
    theirs["zero_optimization"] = {"stage": zero, "stage3_param_persistence_threshold": 1e6, **tuning}
    (tmp_path / "ds.json").write_text(json.dumps(theirs), encoding="utf-8-sig")
    engine = new_engine(2, zero=zero, deepspeed_config=str(tmp_path / "ds.json"))
    assert engine.partition.engine.zero_reduce_bucket_size() == 20_000
    assert_follows(engine, plain_loop("adamw", 2), 2e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"zero_optimization": {"stage": 3}}', r"zero_optimization\.stage = 3 clashes with --zero"),
        ('{"optimizer": {"type": "Lamb"}}', "clashes with --optimizer"),
        ('{"zero_optimization": {"zero_quantized_weights": true}}', "zero_quantized_weights is not known to be right"),
        ('{"a": 1,\n}', "line 2"),
    ],
)
def test_a_clash_in_a_users_deepspeed_json_is_named(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(InputError, match=message):
        new_engine(deepspeed_config=str(tmp_path / "ds.json"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's dropout draws from its own generator")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_seeded_step_gives_the_bits_of_the_global_generator_and_leaves_it_alone(checkpointing):
    def with_a_head_that_drops(model, batch):
        return loss_sums(model, batch) + sequence_logits(head, torch.ones(4, 32)).sum()

    head, found = RobertaForSequenceClassification(small_model(0.3).config).requires_grad_(False), []
    for seed in (None, 5):
        engine = new_engine(dropout=0.1, activation_checkpointing=checkpointing)
        engine.loss_sums, before = with_a_head_that_drops, torch.manual_seed(6 if seed else 5).get_state()
        found.append((engine.step([SOURCE.batch(range(3))], 1e-3, seed), engine.optimizer.collect("master")))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(*found, rtol=0, atol=0)
