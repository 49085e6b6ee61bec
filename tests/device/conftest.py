import logging

import pytest

from fastbert.device import checks
from fastbert_kernels import tuning


@pytest.fixture
def new_start(monkeypatch, tmp_path):
    """An empty cache, and the kernels as under `auto` on a GPU. Calling it forgets what the process knew."""
    monkeypatch.setenv("FASTBERT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setattr(checks, "choice", lambda *_: "auto")
    monkeypatch.setattr(logging.getLogger("fastbert"), "propagate", True)

    def forget():
        tuning._remembered.clear()
        tuning._substitutes.clear()
        tuning._choices_changed()

    forget()
    yield forget
    forget()
