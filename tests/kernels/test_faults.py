"""Faults that kernel libraries have shipped, tried on every op."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fastbert_kernels as ops
from fastbert_kernels import backend, dropout
from fastbert_kernels.dropout import _random_words
from fastbert_kernels.varlen_attention import reference as attention_reference
from tests import DEVICE, REAL_GPU
from tests.kernels.compare import bounds, randn, run
from tests.kernels.test_blocks import block_weights


def ids():
    return (torch.arange(48, device=DEVICE) % 7)[::2]


def sequences():
    return ops.Sequences(bounds([15, 9]), 15)


# Each op with dropout on, and its inputs.
OPS = {
    "attention": (lambda qkv: ops.attention(qkv, *sequences(), 0.3), lambda: [randn(24, 3, 2, 16)]),
    "add_layer_norm": (
        lambda *x: ops.add_layer_norm(*x[:4], x_bias=x[4], dropout_p=0.3),
        lambda: [*randn(2, 24, 32), *randn(3, 32)],
    ),
    "embed_layer_norm": (
        lambda *x: ops.embed_layer_norm([ids()] * 3, x[:3], *x[3:], dropout_p=0.3),
        lambda: [*randn(3, 7, 32), *randn(2, 32)],
    ),
    "attention_block": (
        lambda x, *w: ops.attention_block(x, ops.BlockWeights(*w), sequences(), 2, attention_dropout_p=0.3),
        lambda: [randn(24, 32), *block_weights(32, 96, 32)],
    ),
    "feed_forward_block": (
        lambda x, *w: ops.feed_forward_block(x, ops.BlockWeights(*w), dropout_p=0.3),
        lambda: [randn(24, 32), *block_weights(32, 64, 64)],
    ),
    "linear_cross_entropy": (
        lambda *x: ops.linear_cross_entropy(*x, ids(), reduction="none", select_rows=False),
        lambda: [randn(24, 32), randn(64, 32), randn(64)],
    ),
}
every_op = pytest.mark.parametrize("name", OPS)
dropout_ops = pytest.mark.parametrize("name", [name for name in OPS if name != "linear_cross_entropy"])


def same_bits(left, right):
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))


def forward(name, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(0)
    return OPS[name][0](*leaves), leaves


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: torch.stack([x, x + 1], -1)[..., 0],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@every_op
@pytest.mark.parametrize("layout", [*LAYOUTS, "stride 0"])
def test_strides_of_inputs_and_gradients(name, layout):
    arrange = LAYOUTS.get(layout, lambda x: x[:1].expand(x.shape))
    inputs = [arrange(x) for x in OPS[name][1]()]
    (out, leaves), (dense_out, dense_leaves) = forward(name, inputs), forward(name, [x.contiguous() for x in inputs])
    grad = arrange(randn(*out.shape))
    expected = [dense_out, *torch.autograd.grad(dense_out, dense_leaves, grad.contiguous())]
    torch.testing.assert_close([out, *torch.autograd.grad(out, leaves, grad)], expected, rtol=1e-4, atol=1e-4)


@every_op
def test_nothing_is_overwritten_and_a_second_backward_gives_the_same_bits(name):
    out, leaves = forward(name, OPS[name][1]())
    watched = [out, *leaves, grad := randn(*out.shape)]
    before = [x.detach().clone() for x in watched]
    first = torch.autograd.grad(out, leaves, grad, retain_graph=True)
    assert same_bits(watched, before) and same_bits(leaves, forward(name, before[1:-1])[1])
    assert same_bits(first, torch.autograd.grad(out, leaves, grad))


def test_attention_backward_gives_the_same_bits_on_every_run():
    lengths, repeats = ([512, 300, 100] * 8, 100) if REAL_GPU else ([130], 2)
    qkv = [randn(sum(lengths), 3, 2, 64)]
    runs = (
        run(lambda x: ops.attention(x, bounds(lengths), max(lengths), 0.1), qkv, torch.bfloat16) for _ in range(repeats)
    )
    first = next(runs)
    assert all(same_bits(first, again) for again in runs)


@dropout_ops
def test_dropout_follows_torchs_generator(backend, name):
    function, inputs = OPS[name][0], OPS[name][1]()
    assert not torch.equal(function(*inputs), function(*inputs))
    plain = run(function, inputs, torch.float32)
    assert same_bits(plain, run(lambda *x: checkpoint(function, *x, use_reentrant=False), inputs, torch.float32))


@pytest.mark.gpu
def test_graph_replays_draw_new_masks():
    inputs = OPS["add_layer_norm"][1]()
    OPS["add_layer_norm"][0](*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = OPS["add_layer_norm"][0](*inputs)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.parametrize("head", [None, 0])
@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_masks_have_the_rate_and_no_pattern(head, rate):
    seed = dropout.draw_seed(DEVICE, rate)

    def draw(seed=seed, first=0, head=head):
        return (dropout.kernel_mask(seed, rate, range(first, first + 256), 256, head).float() - (1 - rate)).flatten()

    keep, sigma = draw(), (rate * (1 - rate)) ** 0.5
    assert abs(keep.mean()) < 4 * sigma / 256
    assert keep.view(-1, 32).mean(0).abs().max() < 4.5 * sigma / 2048**0.5
    # Row 2^24 of 256 columns is where a flat 32-bit counter would start again.
    others = [draw(seed=seed + 1), draw(seed=seed + (1 << 32)), draw(first=1 << 24), draw(head=1)]
    for other in [*others, *(keep.roll(shift) for shift in (1, 2, 8, 32, 256))]:
        assert abs((keep * other).mean()) < 4.5 * sigma**2 / 256


@triton.jit
def _both_generators(Out, Seed):
    seed, rows = tl.load(Seed), tl.arange(0, 64) * 33_554_431
    ours, tritons = (
        _random_words(seed, rows, 5, 6, 3),
        tl.philox(seed, rows, rows * 0 + 5, rows * 0 + 6, rows * 0 + 3, 7),
    )
    for i in tl.static_range(4):
        tl.store(Out + 64 * i + tl.arange(0, 64), ours[i] == tritons[i])


def test_the_generator_is_philox():
    agree = torch.zeros(256, dtype=torch.int8, device=DEVICE)
    _both_generators[(1,)](agree, dropout.draw_seed(DEVICE, 0.1))
    assert agree.all()


def test_the_reference_drops_at_the_same_rate_and_scale():
    out = dropout.reference_dropout(torch.ones(1001, 999), 0.1)
    assert out.max() == dropout.keep_scale(0.1) and out.mean().item() == pytest.approx(1, abs=1.5e-3)
    assert not dropout.reference_dropout(torch.ones(100), 1.0).any()


@pytest.mark.two_gpus
def test_a_launch_goes_to_the_device_of_its_tensors():
    inputs = [x.to("cuda:1") for x in (randn(4, 8), randn(4, 8), *randn(2, 8))]
    expected = torch.nn.functional.layer_norm(inputs[0] + inputs[1], (8,), *inputs[2:])
    # The second launch is of the kernel that the first one kept.
    for _ in range(2):
        torch.testing.assert_close(ops.add_layer_norm(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert torch.cuda.current_device() == 0


@every_op
def test_a_second_order_gradient_is_refused_with_its_remedy(name):
    out, leaves = forward(name, OPS[name][1]())
    with pytest.raises(RuntimeError, match="set FASTBERT_BACKEND=torch"):
        torch.autograd.grad(out.sum(), leaves, create_graph=True)


def test_fp32_dots_follow_torchs_setting():
    assert backend.dot_precision(torch.float32) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert backend.dot_precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_no_silent_fallback(monkeypatch):
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        ops.add_layer_norm(randn(2, 8).double(), None, *randn(2, 8))
    monkeypatch.setenv("FASTBERT_BACKEND", "tritn")
    with pytest.raises(ValueError, match="FASTBERT_BACKEND is 'tritn'"):
        ops.add_layer_norm(randn(2, 8), None, *randn(2, 8))


@every_op
def test_opcheck(name, monkeypatch):
    """The op's arguments are caught on their way in, by making it take the path that torch.compile takes."""
    operator, calls = getattr(torch.ops.fastbert, "sublayer" if name.endswith("block") else name).default, []

    class Catch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is operator:
                calls.append(tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), args))
            return function(*args, **kwargs or {})

    with mock.patch("torch.compiler.is_compiling", lambda: True), Catch():
        forward(name, OPS[name][1]())
    # The unused words of attention's mask are never written, and opcheck would compare them.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    torch.library.opcheck(operator, calls[0])


@every_op
def test_torch_compile_traces_the_op_whole(name):
    function, inputs = OPS[name][0], OPS[name][1]()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert same_bits(run(compiled, inputs, torch.float32), run(function, inputs, torch.float32))


def test_the_reference_attention_has_second_derivatives(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    qkv = randn(5, 3, 1, 4).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: ops.attention(x, bounds([3, 2]), 3), [qkv], fast_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_the_reference_attention_on_a_gpu_reads_no_length(rate, nullgpu):
    """With empty sequences on either side, and slack."""
    inputs, keep = [randn(9, 2, 8), randn(12, 2, 2, 8)], randn(2, 9, 6) > 0

    def attend(q, kv):
        queries, keys = (ops.Sequences(cu.to(q.device), 6) for cu in lengths)
        return attention_reference.cross_attention(q, kv, queries, keys, rate, keep=keep.to(q.device))

    lengths = bounds([3, 0, 2, 2]), bounds([6, 2, 0, 1])
    with nullgpu.counting() as counts:
        attend(*inputs)
    on_gpu, on_cpu = (run(attend, [x.to(device) for x in inputs], torch.float32) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)
    assert counts.host_waits == 0
