"""Memory traffic of the compiled kernels against the least that they could cause, as the PTX executor counts it."""

import pytest
import torch

import fastbert_kernels as ops
from tests.kernels.compare import bounds, randn

pytestmark = pytest.mark.gpu


@pytest.fixture
def waste(nullgpu, monkeypatch):
    """`waste(space, work)` is the most by which any kernel that does much there exceeds the least cost."""
    from nullgpu import compiled, counts

    def totals(space):
        summaries = {key: counts.summary(kernel) for key, kernel in compiled._loaded.items()}
        costs = {key: [*summary[f"{space} runs, least cost, cost"].values()] for key, summary in summaries.items()}
        return {key: torch.tensor(rows).view(-1, 3).sum(0) for key, rows in costs.items()}

    def measure(space, work):
        before = totals(space)
        work().sum().backward()
        added = torch.stack([total - before.get(key, 0) for key, total in totals(space).items()])
        _, least, cost = added[added[:, 1] > added[:, 1].max() / 10].T
        return (cost / least).max()

    monkeypatch.setattr("nullgpu.executor.COUNTS_FILE", "unwritten")
    return measure


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 160), (torch.bfloat16, 128)], ids=["fp32", "bf16"])
def test_attention_has_few_bank_conflicts(waste, dtype, length):
    qkv = randn(length, 3, 2, 64).to(dtype).requires_grad_()
    assert waste("shared", lambda: ops.attention(qkv, bounds([length]), length, 0.1)) < 1.3


def test_the_norm_uses_whole_sectors_under_autocast(waste):
    x, residual, norm = randn(16, 768).bfloat16().requires_grad_(), randn(16, 768), randn(2, 768)
    assert waste("global", lambda: ops.add_layer_norm(x, residual, *norm, dropout_p=0.1)) < 1.05
