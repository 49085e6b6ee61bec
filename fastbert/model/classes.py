"""Where a model pickled by the first release looks for its class. Only unpickling comes here."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    return getattr(import_module("fastbert.hf"), name)
