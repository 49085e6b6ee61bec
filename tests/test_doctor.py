import math
import re

import pytest
import torch

from fastbert import kernel_checks
from fastbert.cli import main


def verdicts(capsys):
    return dict(re.findall(r"^(.+?) +(ok|FAILED):", capsys.readouterr().out, re.MULTILINE))


def test_every_kernel_passes(monkeypatch, capsys):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    main(["doctor"])
    assert list(verdicts(capsys).values()) == ["ok"] * 7


@pytest.mark.parametrize("fault", [lambda out: out * 1.05, lambda out: out * math.nan, lambda out: 1 / 0])
def test_a_wrong_kernel_is_named(monkeypatch, capsys, fault):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    kernel = kernel_checks.ops.add_layer_norm
    monkeypatch.setattr(kernel_checks.ops, "add_layer_norm", lambda *x, **options: fault(kernel(*x, **options)))
    monkeypatch.setattr(kernel_checks.KernelChecks, "all", lambda checks: {"layer norm": checks.layer_norm})
    with pytest.raises(SystemExit):
        main(["doctor"])
    assert verdicts(capsys) == {"layer norm": "FAILED"}


def test_with_no_kernels_it_says_that_none_was_checked(monkeypatch, capsys):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    main(["doctor"])
    out = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in out and "not checked" in out and "ok:" not in out


def test_a_mistyped_backend(monkeypatch, capsys):
    monkeypatch.setenv("FASTBERT_BACKEND", "cuda")
    with pytest.raises(SystemExit):
        main(["doctor"])
    assert "FASTBERT_BACKEND is 'cuda'" in capsys.readouterr().err
