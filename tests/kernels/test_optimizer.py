import pytest
import torch

from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import Hyper, Piece, Shard
from tests import DEVICE
from tests.kernels.compare import randn
from tests.optimizers import Lamb

HYPER = Hyper(lr=0.01, beta1=0.9, beta2=0.999, eps=1e-6, weight_decay=0.1)
PIECES = [Piece(0, 4104, 0, True), Piece(4104, 4112, 1, False), Piece(4112, 4200, 2, True)]


def new_shard(dtype, home=DEVICE):
    master = randn(4200).to(home)
    return Shard(master, master * 0, master * 0, master.to(DEVICE, dtype, copy=True), PIECES)


def new_count():
    return torch.zeros((), dtype=torch.float64, device=DEVICE)


@pytest.mark.parametrize("home", sorted({DEVICE.type, "cpu"}))
@pytest.mark.parametrize("lamb", [False, True], ids=["adamw", "lamb"])
def test_matches_a_per_tensor_optimizer(backend, dtype, lamb, home):
    shard, updates = new_shard(dtype, home), new_count()
    tensors = [shard.master[piece.start : piece.end].to(DEVICE, torch.float64) for piece in PIECES]
    groups = [{"params": tensors[::2], "weight_decay": 0.1}, {"params": tensors[1:2], "weight_decay": 0.0}]
    plain = (Lamb if lamb else torch.optim.AdamW)(groups, lr=0.01, eps=1e-6)
    for size in (1.0, 1e-3, 0.1):
        grad = randn(4200, scale=size * 128).to(dtype)
        options = {"max_norm": 1.0, "loss_scale": 128.0, "lamb_tensors": 3 * lamb}
        norm = optimizer_step([shard], [grad], updates, HYPER, **options)
        for tensor, piece in zip(tensors, PIECES, strict=True):
            tensor.grad = grad[piece.start : piece.end].double() / 128
        assert norm.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(tensors, 1.0).item(), rel=1e-6)
        plain.step()
    torch.testing.assert_close(shard.master.to(DEVICE), torch.cat(tensors).float(), rtol=1e-6, atol=1e-7)
    assert torch.equal(shard.weights, shard.master.to(DEVICE, dtype))


@pytest.mark.parametrize("lamb_tensors", [0, 3])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(backend, value, lamb_tensors):
    shards, grads, updates = [new_shard(torch.bfloat16) for _ in range(2)], list(randn(2, 4200)), new_count()
    grads[1][4199] = value
    state = [x for shard in shards for x in (shard.master, shard.mean, shard.variance, shard.weights)] + [updates]
    before = [x.clone() for x in state]
    assert not optimizer_step(shards, grads, updates, HYPER, max_norm=1.0, lamb_tensors=lamb_tensors).isfinite()
    assert all(map(torch.equal, state, before))
