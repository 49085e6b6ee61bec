"""What the interpreter cannot show: that the compiler takes every kernel, and what it makes of it."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest

import fastbert_kernels
from benchmarks.compiling import SHARED_MEMORY, compile_for
from fastbert_kernels import tuning

# Each takes minutes with nothing in Triton's cache, so they run on request: COMPILE_FOR="80 89 90 100 120".
CAPABILITIES = [int(capability) for capability in os.environ.get("COMPILE_FOR", "").split()]


def assert_fit(reports, capability):
    assert [report for report in reports if report["shared"] > SHARED_MEMORY[capability]] == []
    assert [report for report in reports if report["candidate"] and (report["spilled"] or report["serialized"])] == []


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_configuration_compiles_and_fits(capability):
    reports = compile_for(capability, "every_configuration")
    assert_fit(reports, capability)
    sources = "".join(path.read_text() for path in Path(fastbert_kernels.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"def (\w+_kernel)\(", sources)) <= {report["name"] for report in reports}


def test_berts_shapes_on_an_h100():
    reports = compile_for(90, "bert_shapes")
    assert_fit(reports, 90)
    assert [report for report in reports if report["spilled"] or report["serialized"]] == []
    assert all(report["wgmma"] for report in reports if "PRECISION" in report)

    def default(name):
        return next(report for report in reports if report["name"] == name)

    assert default("attention_forward_kernel")["blocks"] == (4 if tuning.CAPS_FIT else 3)
    assert default("attention_query_gradient_kernel")["blocks"] == 3
    for report in reports:
        if "matmul" in report["name"]:
            assert report["blocks"] >= int(re.search(r" b(\d)", report["candidate"])[1]), report

    # Instructions a thread for 64 x 64 scores on 4 warps, which is 32 scores or one word of the mask.
    forward, mask = default("attention_forward_kernel"), default("attention_mask_kernel")
    tiles = forward["QUERIES"] * forward["KEYS"] / forward["warps"] / 1024
    assert 0 < forward["loop"] / tiles + mask["loop"] * mask["warps"] * 32 / mask["QUERIES"] <= 665


def test_200_batch_shapes_compile_a_few_variants():
    """Attention has two layouts (all rows, some rows), and its key kernel two forms for each."""
    variants = Counter(report["name"] for report in compile_for(90, "random_shapes"))
    assert len(variants) > 10 and max(variants.values()) <= 4, variants
