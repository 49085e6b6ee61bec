"""What the suite counts on the null GPU: launches, bytes and peak memory."""

import pytest
import torch

from benchmarks import commands, memory
from benchmarks.batches import shape_of
from benchmarks.parts import Process
from benchmarks.workloads import Workload
from tests.null_gpu.kernels import double_kernel, scale

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("nullgpu")]
counts_bytes = pytest.mark.skipif(not memory.SEES_READS, reason="this torch cannot tell what a kernel reads")


def counted(*arguments):
    (row,) = Process(commands.memory_part(*arguments)).finish(None)
    assert "error" not in row
    return row


@counts_bytes
@pytest.mark.parametrize(
    ("work", "operands"),
    [
        (lambda x: x @ x, 3),
        (lambda x: x.add_(x), 3),
        (lambda x: torch.empty_like(x).copy_(x), 2),
        (lambda x: torch.zeros_like(x).view(-1), 1),
        (lambda x: torch.neg(x, out=x), 2),
        (lambda x: scale(x, 2.0), 2),
        (lambda x: double_kernel[(1,)](x, BLOCK=16, num_warps=1), 2),
    ],
)
def test_each_operand_counts_once_for_a_read_and_once_for_a_write(work, operands):
    x = torch.ones(4, 4, device="cuda")
    (counts,) = memory.traffic(lambda: work(x), shape_of(Workload.named("tiny-16-b1"), 2)).values()
    assert (counts["launches"], counts["moved_bytes"]) == (1, operands * x.nbytes)


def test_a_matmul_that_skips_autograd_counts_its_arithmetic():
    x, launches = torch.ones(4, 4, device="cuda"), []
    with memory.Launches(launches.append), torch.inference_mode():
        torch.nn.functional.linear(x, x)
    assert [launch.flops for launch in launches] == [2 * 4**3]


@counts_bytes
def test_base_128_moves_at_most_57_gb_with_the_fused_matmul():
    # The matmuls of eleven layers alone must move 29 GB.
    assert 29e9 < counted("base-128", "fastbert-triton-matmul")["moved_bytes"] <= 57e9


@counts_bytes
def test_on_a_small_card_base_512_takes_one_pass_in_40_percent_of_eagers_memory():
    small, roomy, eager = (counted("base-512", *case) for case in [("fastbert", 13), ("fastbert",), ("eager",)])
    assert small["plan"] == "1 x 64, recompute" and small["peak_bytes"] <= 0.4 * eager["peak_bytes"]
    assert small["modelled_seconds"] <= 1.03 * roomy["modelled_seconds"]


def test_host_counts_fewer_launches_than_transformers():
    rows = Process(commands.host_part(["infer"], ["engine-graphs", "dropin"], rounds=1, gpu=False)).finish(None)
    launches = {row["case"]: row["launches"] for row in rows}
    # A drop-in that was handed a mask of zeros would launch next to nothing.
    assert launches["engine-graphs"] < 12 * 4 < launches["dropin"] < launches["stock"]
