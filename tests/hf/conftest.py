import os
import warnings
from unittest import mock

import pytest

from fastbert import SlowPathWarning
from tests import DEVICE


@pytest.fixture(autouse=True)
def no_unexpected_slow_path():
    """transformers' own code would pass every comparison with itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        yield


@pytest.fixture(autouse=True)
def packed_on_a_cpu(monkeypatch):
    """Left to itself, a CPU would run batches as small as these through transformers' layers."""
    if DEVICE.type == "cpu" and os.environ.get("FASTBERT_BACKEND", "auto") == "auto":
        monkeypatch.setenv("FASTBERT_BACKEND", "torch")


@pytest.fixture
def lone_process():
    """Accelerate keeps its state in classes and variables, and takes up the ranks that other tests leave set."""
    from accelerate.state import AcceleratorState

    variables = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    with mock.patch.dict(os.environ, variables, clear=True):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
