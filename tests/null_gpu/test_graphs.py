"""A sound graph gives eager results, and each planted fault gives the wrong ones that a GPU would."""

import pytest
import torch

from tests.null_gpu.kernels import scale

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("nullgpu")]


def cuda(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda")


def capture(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        return graph, function()


def test_a_capture_does_nothing_and_a_replay_all():
    x, total, pinned = cuda(1, 2), cuda(0, 0), torch.zeros(2).pin_memory()
    graph, _ = capture(lambda: total.add_(scale(x.clone(), 3.0) + pinned.cuda(non_blocking=True)))
    assert total.tolist() == [0, 0]
    graph.replay()
    x.copy_(cuda(10, 20))
    pinned.fill_(100)
    graph.replay()
    assert total.tolist() == [133, 166]


def test_bare_copies_are_recorded():
    x, y = cuda(1, 2), cuda(0, 0)

    def copy():
        with torch._C._DisableTorchDispatch():
            y.copy_(x)

    graph, _ = capture(copy)
    assert y.tolist() == [0, 0]
    graph.replay()
    assert y.tolist() == [1, 2]


def test_replays_draw_what_eager_calls_would():
    def draw():
        return torch.rand(3, device="cuda") + torch.randn(2**21, device="cuda")[:3] + torch.rand(3, device="cuda")

    torch.manual_seed(1)
    eager = [draw().tolist() for _ in range(3)]
    graph, drawn = capture(draw)
    torch.manual_seed(1)
    for expected in eager:
        graph.replay()
        assert drawn.tolist() == expected
    assert eager[0] != eager[1]


def test_fault_a_stale_input():
    x = cuda(1, 2)
    graph, y = capture(lambda: scale(x, 2.0))
    x = cuda(10, 20)  # It should have been copied in.
    graph.replay()
    assert y.tolist() == [2, 4]


def test_fault_frozen_host_scalars():
    x, rate, in_a_tensor = cuda(1), 2.0, torch.tensor(2.0)
    graph, y = capture(lambda: torch.cat([x * rate, scale(x, rate), x * in_a_tensor]))
    rate = 5.0
    in_a_tensor.fill_(5.0)
    graph.replay()
    assert y.tolist() == [2, 2, 2]


def test_fault_an_input_whose_memory_went_to_another():
    inputs = [cuda(1, 2)]
    graph, y = capture(lambda: inputs[0] + 1)
    address, others = inputs.pop().data_ptr(), []
    while not others or others[-1].data_ptr() != address:
        assert len(others) < 100, "the recording keeps its input alive"
        others.append(cuda(70, 80))
    graph.replay()
    assert y.tolist() == [71, 81]


def test_fault_an_input_that_was_freed():
    # In a segment that an earlier test has left, the input could not be given back alone.
    torch.cuda.empty_cache()
    inputs = [torch.ones(2**26, device="cuda")]
    graph, _ = capture(lambda: inputs[0].sum())
    inputs.clear()
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


def test_fault_a_shared_pool_replayed_out_of_order():
    x, pool = cuda(1), torch.cuda.graph_pool_handle()
    first, _ = kept = capture(lambda: (x + 100) * 2, pool)
    second, y = capture(lambda: x * 3, pool)
    second.replay()
    assert y.item() == 3
    first.replay()  # Its temporary is where the second's output is.
    assert (y.item(), kept[1].item()) == (101, 202)


def test_fault_a_gradient_that_the_next_replay_overwrites():
    weight = cuda(1).requires_grad_()
    graphed = torch.cuda.make_graphed_callables(torch.mul, (cuda(1).requires_grad_(), cuda(1)))
    for x in (1, 10):
        graphed(weight, cuda(x)).sum().backward()
    # It should be 11, but autograd adopted the graph's own buffer as `.grad`.
    assert weight.grad.item() == 20, weight.grad
