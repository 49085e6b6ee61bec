import pytest
import torch

from fastbert_kernels.linear.launch import gelu_linear_backward, linear_gelu
from tests import DEVICE

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gelu_is_exact_to_rounding_for_every_16_bit_input(dtype):
    x = torch.arange(-(1 << 15), 1 << 15, device=DEVICE).to(torch.int16).view(dtype).nan_to_num(0, 0, 0)
    one, zero = torch.ones(1, 1, dtype=dtype, device=DEVICE), torch.zeros_like(x)
    pre, out = linear_gelu(one, x[:, None], zero, "input")
    slope, _, _ = gelu_linear_backward(one, zero[None] + 1, pre, "input")
    wide = pre.double()
    cdf, density = torch.special.erfc(-wide / 2**0.5) / 2, torch.exp(-wide * wide / 2) / (2 * torch.pi) ** 0.5
    info = torch.finfo(dtype)
    # Rounding alone gives half an epsilon. A GPU's exp2 flushes what is below 2^-126.
    tolerance = {"rtol": 0.65 * info.eps, "atol": max(info.smallest_normal * info.eps * 0.65, 1e-36)}
    torch.testing.assert_close(out.double(), wide * cdf, **tolerance)
    # The slope crosses zero, where only an absolute error has a meaning.
    torch.testing.assert_close(slope.double(), cdf + wide * density, rtol=0.65 * info.eps, atol=3e-5)
