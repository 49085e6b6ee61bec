import pytest
import torch

from fastbert_kernels import add_layer_norm
from fastbert_kernels.layer_norm import launch, reference
from tests.kernels.compare import assert_as_exact_as_pytorch, mask, randn, run

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.mark.parametrize(
    ("rows", "width", "rate"), [(19, 768, 0.1), (70, 100, 0.0), (9, 4096, 0.5), (40, 30, 0.1), (40, 7, 0.1)]
)
def test_matches_pytorch(dtype, rows, width, rate, monkeypatch):
    monkeypatch.setattr(launch, "BACKWARD_PROGRAMS", 3)
    keep = mask(rate, rows, width)
    assert_as_exact_as_pytorch(
        lambda *inputs: add_layer_norm(*inputs[:4], x_bias=inputs[4], dropout_p=rate),
        lambda *inputs: reference.add_layer_norm(*inputs[:4], x_bias=inputs[4], dropout_p=rate, keep=keep),
        # Gains near 1: under one far larger, the comparison would rest on the last bits of a single column.
        [randn(rows, width), randn(rows, width), 1 + randn(width, scale=0.2), randn(width), randn(width)],
        dtype,
    )


def test_no_residual_with_leading_dimensions_and_a_large_mean(dtype):
    assert_as_exact_as_pytorch(
        lambda x, *norm: add_layer_norm(x, None, *norm, eps=1e-5),
        lambda x, *norm: reference.add_layer_norm(x, None, *norm, eps=1e-5),
        [randn(3, 11, 96) + 100, randn(96), randn(96)],
        dtype,
    )


def test_an_fp32_residual_stays_fp32(backend):
    x, residual, weight, bias = randn(5, 64).bfloat16(), randn(5, 64), randn(64), randn(64)
    expected = torch.nn.functional.layer_norm(x + residual, (64,), weight, bias, 1e-12)
    torch.testing.assert_close(add_layer_norm(x, residual, weight, bias), expected)


def test_no_rows(backend):
    out, *grads = run(add_layer_norm, [randn(0, 64), randn(0, 64), randn(64), randn(64)], torch.float32)
    assert out.shape == (0, 64) and not any(grad.any() for grad in grads)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"weight must be \[8\]"):
        add_layer_norm(randn(2, 8), None, randn(9), randn(8))
    with pytest.raises(ValueError, match="residual must be"):
        add_layer_norm(randn(2, 8), randn(1, 8), randn(8), randn(8))
    with pytest.raises(ValueError, match="up to 16384"):
        add_layer_norm(randn(1, 20_000), None, randn(20_000), randn(20_000))
