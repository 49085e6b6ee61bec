"""torch's ops and Triton's kernels give what the CPU gives, and what a GPU would refuse is refused."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.null_gpu.kernels import scale, scale_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("nullgpu")]


def test_training_follows_the_cpu():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, tokens = nn.Sequential(nn.Embedding(9, 16), layer, nn.Linear(16, 9)), torch.randint(9, (3, 5))

    def losses(model, tokens, autocast=False):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses(copy.deepcopy(model), tokens))
    assert_close(list(losses(copy.deepcopy(model).cuda(), tokens.cuda())), expected, rtol=1e-5, atol=0)
    assert_close(list(losses(copy.deepcopy(model).cuda(), tokens.cuda(), True)), expected, rtol=2e-2, atol=0)


def test_only_a_result_of_unknown_size_waits(nullgpu):
    x = torch.arange(6, device="cuda")
    with nullgpu.counting() as by_position:
        shuffled = x[x.flip(0)]
    with nullgpu.counting() as by_mask:
        chosen = x[x > 3]
    assert (shuffled.tolist(), chosen.tolist()) == ([5, 4, 3, 2, 1, 0], [4, 5])
    assert (by_position.host_waits, by_mask.host_waits) == (0, 1)


def test_threads_printing_inference_and_custom_ops():
    @torch.library.custom_op("checks::twice_and_one", mutates_args=())
    def twice_and_one(x: torch.Tensor) -> torch.Tensor:
        return scale(x, 2.0) + 1

    x = torch.tensor([1.5, 2.5], device="cuda")
    assert ThreadPoolExecutor().submit(lambda: (x + x).tolist()).result() == [3, 5]
    assert repr(x) == "tensor([1.5000, 2.5000], device='cuda:0')"
    assert twice_and_one(x).tolist() == [4, 6]
    with torch.inference_mode():
        assert nn.functional.linear(x, x[None]).item() == 8.5


def test_random_numbers_follow_the_cuda_generator():
    cpu_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.rand(4, device="cuda").equal(first) and not first.equal(second)
    assert torch.get_rng_state().equal(cpu_state)


def test_a_kernel_without_values_is_refused():
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="cannot compute"), torch._C._DisableTorchDispatch():
        x + x


def test_a_kept_kernel_has_values():
    x, y = torch.arange(16.0, device="cuda"), torch.empty(16, device="cuda")
    kept = scale_kernel[(1,)](x, y, 2.0, 16, BLOCK=16)[1, 1, 1]
    kept(x, y, 3.0, 16, 16)
    assert y.equal(3 * x)


@pytest.mark.two_gpus
def test_a_kernel_on_the_wrong_device_is_refused():
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        scale(torch.ones(4, device="cuda:1"), 2.0)


@pytest.mark.two_gpus
def test_a_kernel_that_races_with_another_stream_is_caught(nullgpu):
    if not nullgpu.library.RACES:
        pytest.skip("needs --races")
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        scale(x, 2.0)
    with pytest.raises(torch.cuda._sanitizer.CUDASanitizerErrors):
        x[2:].zero_()
    torch.cuda.synchronize()
