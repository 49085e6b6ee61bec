import functools
import json

import pytest
import torch

from benchmarks import batches, timing
from benchmarks.__main__ import main

measured_once = functools.cache(timing.ceilings)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Nearly all of a tiny model is its word table."""
    monkeypatch.setattr(batches, "sized_config", functools.partial(batches.sized_config, vocab_size=1210))
    monkeypatch.setattr(timing, "ceilings", measured_once)


@pytest.fixture
def bench(tmp_path):
    """Runs a command in this process, and returns its result."""

    def run(command):
        output = tmp_path / "result.json"
        main([*command.split(), "--isolate", "false", "--output", str(output)])
        return json.loads(output.read_text())

    return run


@pytest.fixture
def traced_only(monkeypatch):
    """torch.compile traces but generates no code, which on a CPU takes minutes."""
    plain_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, mode=None, **rest: plain_compile(function, backend="eager"))
    yield
    torch.compiler.reset()
