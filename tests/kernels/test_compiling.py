"""What the interpreter cannot show: that the compiler takes every kernel, and what it makes of it."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import fastbert_kernels

SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}


def compile_for(capability, workload):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compiling", str(capability), workload]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_configuration_compiles_and_fits_shared_memory(capability):
    reports = compile_for(capability, "every_configuration")
    assert [report for report in reports if report["shared"] > SHARED_MEMORY[capability]] == []
    sources = "".join(path.read_text() for path in Path(fastbert_kernels.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"def (\w+_kernel)\(", sources)) <= {report["name"] for report in reports}


def test_berts_shapes_on_an_h100():
    reports = compile_for(90, "bert_shapes")
    assert [report for report in reports if report["spilled"]] == []
    assert all(report["wgmma"] for report in reports if "PRECISION" in report)

    def longest_loop(name):
        return max((report for report in reports if report["name"] == name), key=lambda report: report["loop"])

    # Instructions a thread for 64 x 64 scores on 4 warps, which is 32 scores or one word of the mask.
    forward, mask = longest_loop("attention_forward_kernel"), longest_loop("attention_mask_kernel")
    tiles = forward["QUERIES"] * forward["KEYS"] / forward["warps"] / 1024
    assert 0 < forward["loop"] / tiles + mask["loop"] * mask["warps"] * 32 / mask["QUERIES"] <= 665


def test_200_batch_shapes_compile_a_few_variants():
    """Attention has two layouts (all rows, some rows), and its key kernel two forms for each."""
    variants = Counter(report["name"] for report in compile_for(90, "random_shapes"))
    assert len(variants) > 10 and max(variants.values()) <= 4, variants
