import pytest
import torch
import torch.nn.functional as F

from fastbert_kernels import tuning
from fastbert_kernels.linear import launch
from fastbert_kernels.linear.launch import gelu_linear_backward, linear_gelu
from tests import DEVICE
from tests.kernels.compare import assert_as_exact_as_pytorch, randn

CANDIDATES = [
    pytest.param(dtype, str(candidate), id=f"{candidate} {dtype}")
    for size, dtypes in [(2, [torch.bfloat16, torch.float16]), (4, [torch.float32])]
    for index, (candidate, _) in enumerate(tuning.GELU[size])
    for dtype in [dtypes[index % len(dtypes)]]
]
CUBLAS, WIDE_PASS, DESCRIPTORS = (str(candidate) for candidate, _ in tuning.GELU[2][:3])


@pytest.fixture(autouse=True)
def every_candidate_on_one_multiprocessor(monkeypatch):
    """So that each persistent program takes several tiles. A GPU keeps to the candidates that it is offered."""
    monkeypatch.setattr(launch, "card", lambda device: tuning.card(device)._replace(multiprocessors=1))
    if DEVICE.type != "cuda":
        for size, table in list(tuning.GELU.items()):
            monkeypatch.setitem(tuning.GELU, size, [(candidate, tuning.ANY) for candidate, _ in table])
    tuning._choices_changed()
    yield
    tuning._choices_changed()


class FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, up, bias, down, save, forward, backward):
        with tuning.pinned({"gelu forward": forward}):
            saved, out = linear_gelu(x, up, bias, save)
            assert torch.equal(linear_gelu(x, up, bias, "nothing")[1], out)
        ctx.kept = (x, up, down, saved, out, save, backward)
        return out @ down.T

    @staticmethod
    def backward(ctx, grad):
        x, up, down, saved, out, save, backward = ctx.kept
        with tuning.pinned({"gelu backward": backward}):
            grad_pre, sums, again = gelu_linear_backward(grad, down, saved, save)
        assert torch.equal(again, out) if save == "input" else again is None
        return grad_pre @ up, grad_pre.T @ x, sums.sum((0, 1)).to(x.dtype), grad.T @ out, None, None, None


def check(dtype, save, forward, backward, depth=72, width=168, arrange=lambda x: x):
    assert_as_exact_as_pytorch(
        lambda *inputs: FeedForward.apply(*map(arrange, inputs), save, forward, backward),
        lambda x, up, bias, down: F.gelu(F.linear(x, up, bias)) @ down.T,
        [randn(135, depth), randn(width, depth, scale=0.2), randn(width), randn(depth, width, scale=0.2)],
        dtype,
    )


@pytest.mark.parametrize("save", ["slope", "input"])
@pytest.mark.parametrize(("dtype", "name"), CANDIDATES)
def test_every_candidate(dtype, name, save, guarded):
    """At a width of 192 a tile's last strips lie wholly beyond the edge."""
    check(dtype, save, name, name, width=192 if save == "slope" else 168)


@pytest.mark.parametrize(("forward", "backward"), [(CUBLAS, DESCRIPTORS), (DESCRIPTORS, CUBLAS)])
def test_the_choice_may_change_between_forward_and_backward(forward, backward, guarded):
    check(torch.bfloat16, "slope", forward, backward)


def test_what_a_descriptor_cannot_describe(monkeypatch, guarded):
    monkeypatch.setenv("FASTBERT_MATMUL", "triton")
    check(torch.float16, "slope", DESCRIPTORS, DESCRIPTORS, depth=70, width=150)

    def misaligned(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    check(torch.float16, "slope", DESCRIPTORS, DESCRIPTORS, arrange=misaligned)


@pytest.mark.parametrize("matmul", ["cublas", "triton"])
def test_no_rows_and_what_is_saved(matmul, monkeypatch):
    monkeypatch.setenv("FASTBERT_MATMUL", matmul)
    x, weight = randn(0, 16).half(), randn(16, 16).half()
    assert linear_gelu(x, weight, weight[0], "nothing")[0] is None
    saved, out = linear_gelu(x, weight, weight[0], "traced")
    grad_pre, sums, _ = gelu_linear_backward(x, weight, saved, "traced")
    assert saved.shape == out.shape == grad_pre.shape == (0, 16) and not sums.sum(1).any()


@pytest.mark.parametrize("tokens", [400, 1700, 32_768])
def test_backward_fills_the_card_with_few_partial_sums(tokens, monkeypatch):
    grids = []
    monkeypatch.setattr(launch, "launch", lambda kernel, grid, *_, **__: grids.extend(grid))
    grad, weight, saved = (
        torch.empty(shape, device="meta").half() for shape in [(tokens, 768), (768, 3072), (tokens, 3072)]
    )
    _, sums, _ = gelu_linear_backward(grad, weight, saved, "slope")
    assert grids[0] >= 4 * 132 and sums.shape[1] <= 256


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_is_exact_to_rounding_for_every_16_bit_input(dtype):
    x = torch.arange(-(1 << 15), 1 << 15, device=DEVICE).to(torch.int16).view(dtype).nan_to_num(0, 0, 0)
    one, zero = torch.ones(1, 1, dtype=dtype, device=DEVICE), torch.zeros_like(x)
    with tuning.pinned({"gelu forward": WIDE_PASS, "gelu backward": WIDE_PASS}):
        pre, out = linear_gelu(one, x[:, None], zero, "traced")
        slope, _, _ = gelu_linear_backward(one, zero[None] + 1, pre, "traced")
    wide = pre.double()
    cdf, density = torch.special.erfc(-wide / 2**0.5) / 2, torch.exp(-wide * wide / 2) / (2 * torch.pi) ** 0.5
    info = torch.finfo(dtype)
    # Rounding alone gives half an epsilon. A GPU's exp2 flushes what is below 2^-126.
    tolerance = {"rtol": 0.65 * info.eps, "atol": max(info.smallest_normal * info.eps * 0.65, 1e-36)}
    torch.testing.assert_close(out.double(), wide * cdf, **tolerance)
    # The slope crosses zero, where only an absolute error has a meaning.
    torch.testing.assert_close(slope.double(), cdf + wide * density, rtol=0.65 * info.eps, atol=3e-5)
