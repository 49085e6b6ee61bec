import pytest
import torch

from fastbert_kernels import linear_cross_entropy
from fastbert_kernels.cross_entropy import op, reference
from tests import DEVICE
from tests.kernels.compare import FP32_ROUNDINGS, assert_as_exact_as_pytorch, randn, run


def problem(rows, vocabulary, width=32):
    labels = torch.randint(vocabulary, (rows,), device=DEVICE)
    labels[::5], labels[1], labels[2] = -100, 0, vocabulary - 1
    return [randn(rows, width), randn(vocabulary, width, scale=0.3), randn(vocabulary)], labels


def plain(hidden, weight, bias, labels, reduction):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    return torch.nn.functional.cross_entropy(logits, labels, reduction=reduction)


def check(inputs, labels, dtype, roundings=0, op=linear_cross_entropy, **options):
    assert_as_exact_as_pytorch(
        lambda *tensors: op(*tensors, labels, reduction="none", **options),
        lambda *tensors: plain(*tensors, labels, "none"),
        inputs,
        dtype,
        roundings=roundings,
    )


@pytest.mark.parametrize(("vocabulary", "select_rows"), [(5, True), (1001, False), (9000, True)])
def test_matches_pytorch(guarded, dtype, vocabulary, select_rows):
    check(*problem(45, vocabulary), dtype, FP32_ROUNDINGS * (vocabulary == 5), select_rows=select_rows)


@pytest.mark.parametrize("seed", range(1, 20, 3))
def test_the_bound_for_few_classes_holds_for_any_seed_and_fails_a_fault_of_two_millionths(seed):
    torch.manual_seed(seed)
    arguments = (*problem(45, 5), torch.float32, FP32_ROUNDINGS)
    check(*arguments)
    with pytest.raises(AssertionError):
        check(*arguments, lambda *x, **options: linear_cross_entropy(*x, **options) * (1 + 2e-6))


def test_chunks_are_summed_in_fp32(guarded, dtype, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_LOGITS", 1)
    check(*problem(400, 50), dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("chunk", [1, reference.CHUNK_LOGITS])
def test_reductions_with_no_bias(backend, reduction, chunk, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_LOGITS", chunk)
    inputs, labels = problem(30, 70)
    ours = run(lambda *x: linear_cross_entropy(*x, None, labels, reduction=reduction), inputs[:2], torch.float32)
    torch.testing.assert_close(ours, run(lambda *x: plain(*x, None, labels, reduction), inputs[:2], torch.float32))


def test_torch_compile_with_no_bias():
    inputs, labels = problem(30, 70)

    def loss(*x):
        return linear_cross_entropy(*x, None, labels, select_rows=False)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(run(f, inputs[:2], torch.float32) for f in (compiled, loss)), rtol=0, atol=0)


def test_the_loss_scale_arrives_before_fp16_rounds():
    """A wrong word's gradient is 1 / (30,522 x 1,200), which is 0 in fp16."""
    inputs, labels = [randn(6, 16), randn(30_522, 16, scale=0.02), randn(30_522, scale=0.02)], problem(6, 30_522)[1]
    ours, truth = (
        run(lambda *x, f=f: f(*x, labels, reduction="sum") / 1200, inputs, torch.float16, wide, grad_scale=65536.0)
        for f, wide in ((linear_cross_entropy, False), (plain, True))
    )
    torch.testing.assert_close(ours[3].double(), truth[3], rtol=2e-3, atol=0)


@pytest.mark.parametrize("select_rows", [True, False])
@pytest.mark.parametrize("rows", [0, 4])
def test_no_labels_give_zero_loss_and_gradients(guarded, backend, rows, select_rows):
    labels, inputs = torch.full((rows,), -100, device=DEVICE), [randn(rows, 16), randn(9, 16), randn(9)]
    results = run(lambda *x: linear_cross_entropy(*x, labels, select_rows=select_rows), inputs, torch.float32)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("label", [9, -1])
def test_a_label_out_of_range_is_never_a_finite_loss(label, monkeypatch):
    inputs = [randn(2, 16), randn(9, 16), randn(9), torch.tensor([1, label], device=DEVICE)]
    with pytest.raises(IndexError, match=f"label {label} is outside"):
        linear_cross_entropy(*(x.cpu() for x in inputs))
    monkeypatch.setattr(op, "readable_on_host", lambda tensor: False)
    assert linear_cross_entropy(*inputs, reduction="none").isnan().tolist() == [False, True]


def test_memory_is_bounded_and_offsets_fit_beyond_70360_rows(monkeypatch):
    sizes = []
    monkeypatch.setattr(op, "launch", lambda kernel, grid, logits, *_, **__: sizes.append(logits.numel()))
    monkeypatch.setattr(op, "finish_sums", lambda *_, **__: None)
    hidden, weight = (torch.zeros(rows, 768, device="meta", requires_grad=True) for rows in (80_000, 30_522))
    linear_cross_entropy(hidden, weight, None, torch.zeros(80_000, dtype=torch.long, device="meta")).backward()
    assert sum(sizes) >= 2 * 80_000 * 30_522 and max(sizes) <= 1 << 28
