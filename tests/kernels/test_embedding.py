import pytest
import torch

from fastbert_kernels import embed_layer_norm
from fastbert_kernels.embedding import op, reference
from tests import DEVICE
from tests.kernels.compare import assert_as_exact_as_pytorch, mask, randn

pytestmark = pytest.mark.usefixtures("guarded")
SIZES = (20, 9, 2)


def problem(tokens, width, tables=3):
    ids = [torch.randint(size, (tokens,), device=DEVICE) for size in SIZES[:tables]]
    return ids, [*(randn(size, width) for size in SIZES[:tables]), randn(width), randn(width)]


@pytest.mark.parametrize(("tokens", "width", "rate", "tables"), [(300, 40, 0.1, 3), (11, 300, 0.0, 2)])
def test_matches_pytorch(dtype, tokens, width, rate, tables):
    """At 300 tokens a segment's run of lookups spans whole chunks; at 11 some rows are never looked up."""
    (ids, inputs), keep = problem(tokens, width, tables), mask(rate, tokens, width)
    options = {"padding_idx": int(ids[0][0]), "position_padding_idx": int(ids[1][1]), "dropout_p": rate}
    assert_as_exact_as_pytorch(
        lambda *x: embed_layer_norm(ids, x[:-2], *x[-2:], **options),
        lambda *x: reference.embed_layer_norm(ids, x[:-2], *x[-2:], **options, keep=keep),
        inputs,
        dtype,
    )


def test_an_id_out_of_range_is_never_a_finite_row(monkeypatch):
    ids, inputs = problem(2, 16)
    ids[1][1] = 9
    with pytest.raises(IndexError, match="position id 9 is outside the table of 9"):
        embed_layer_norm([x.cpu() for x in ids], inputs[:3], *inputs[3:])
    monkeypatch.setattr(op, "readable_on_host", lambda tensor: False)
    assert embed_layer_norm(ids, inputs[:3], *inputs[3:]).isnan().all(1).tolist() == [False, True]
