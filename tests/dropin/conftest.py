import warnings

import pytest
import torch

from fastbert import SlowPathWarning


@pytest.fixture(autouse=True)
def no_unexpected_slow_path():
    """transformers' own code would pass every comparison with itself."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        yield
