import math
import os
import re

import pytest
import torch
from transformers import BertConfig, DistilBertConfig, ElectraConfig

from fastbert.cli import main
from fastbert.device import checks as doctor
from fastbert.errors import InputError
from fastbert_kernels import tuning
from fastbert_kernels.language import tl, triton
from fastbert_kernels.linear import kernels
from tests import DEVICE

CONFIG = BertConfig(hidden_size=16, num_attention_heads=1, intermediate_size=32, vocab_size=50)


def verdicts(capsys):
    return dict(re.findall(r"^(.+?) +(ok|FAILED):", capsys.readouterr().out, re.MULTILINE))


def test_every_kernel_passes(monkeypatch, capsys):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    small = doctor.Sizes.of(CONFIG)
    monkeypatch.setattr(doctor, "Sizes", lambda *_, **__: small)
    main(["doctor"])
    assert list(verdicts(capsys).values()) == ["ok"] * 8


@pytest.mark.parametrize("fault", [lambda out: out * 1.05, lambda out: out * math.nan, lambda out: 1 / 0])
def test_a_wrong_kernel_is_named(monkeypatch, capsys, fault):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    kernel = doctor.ops.add_layer_norm
    monkeypatch.setattr(doctor.ops, "add_layer_norm", lambda *x, **options: fault(kernel(*x, **options)))
    monkeypatch.setattr(doctor.KernelChecks, "all", lambda checks: {"layer norm": checks.layer_norm})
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


def test_sizes_of_other_families():
    assert doctor.Sizes.of(DistilBertConfig(hidden_dim=100, attention_dropout=0.0)) == (768, 12, 100, 768, 30_522, 0.0)
    assert doctor.Sizes.of(ElectraConfig()) == (256, 4, 1024, 128, 30_522, 0.1)


@pytest.fixture
def new_start(monkeypatch, tmp_path):
    """An empty cache, and the kernels as under `auto` on a card. Calling it forgets what the process knew."""
    monkeypatch.setenv("FASTBERT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setattr(doctor, "choice", lambda *_: "auto")
    monkeypatch.setattr(tuning, "_remembered", {})

    def forget():
        tuning._remembered.clear()
        tuning._choices_changed()

    forget()
    yield forget
    forget()


@pytest.fixture
def start(new_start, monkeypatch):
    """A training run's start in a new process. It gives the checks that ran, of those that are quick to interpret."""
    every, ran = doctor.KernelChecks.all, []

    def some(checks):
        names = ("feed-forward", "AdamW", "LAMB")
        return {name: lambda name=name: ran.append(name) or every(checks)[name]() for name in names}

    def start(config=CONFIG, optimizer="adamw"):
        new_start()
        ran.clear()
        doctor.require_checked_kernels(config, DEVICE, torch.bfloat16, optimizer)
        return ran

    monkeypatch.setattr(doctor.KernelChecks, "all", some)
    return start


def random_state():
    return [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


def test_a_run_checks_what_it_needs_once_and_leaves_no_trace(start):
    before = random_state(), dict(os.environ)
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.float16):
        assert start() == ["feed-forward", "AdamW"]
    assert (random_state(), dict(os.environ)) == before
    assert start() == []
    assert start(optimizer="lamb") == ["LAMB"]
    assert "feed-forward" in start(BertConfig(**CONFIG.to_dict() | {"intermediate_size": 48}))
    with tuning.pinned({"gelu forward": str(tuning.GELU[2][1][0])}):
        assert "feed-forward" in start()


@triton.jit
def _silu_for_gelu(Pre, Out, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.program_id(0) * ROWS * WIDTH + tl.arange(0, ROWS * WIDTH)
    x = tl.load(Pre + at, mask=at < count * WIDTH, other=0.0).to(tl.float32)
    tl.store(Out + at, x / (1 + tl.exp(-x)), mask=at < count * WIDTH)


def test_a_fault_in_a_kernel_stops_every_start_until_it_is_mended(start, monkeypatch):
    with monkeypatch.context() as faulty:
        faulty.setattr(kernels, "gelu_forward_kernel", _silu_for_gelu)
        for _ in range(2):
            with pytest.raises(InputError, match=r"feed-forward: relative error.*FASTBERT_BACKEND=torch"):
                start()
    assert start() == ["feed-forward"]


@pytest.mark.parametrize("order", ["triton", "torch"])
def test_an_order_skips_the_checks(monkeypatch, order):
    monkeypatch.setenv("FASTBERT_BACKEND", order)
    monkeypatch.setattr(doctor, "KernelChecks", lambda *_: pytest.fail("checked"))
    doctor.require_checked_kernels(CONFIG, DEVICE, torch.bfloat16, "adamw")
