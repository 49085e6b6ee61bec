"""Fast BERT. The model is in `model/bert.py`, and the commands are in `api.py`.

The names below load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastbert import hf
from fastbert.errors import InputError

if TYPE_CHECKING:
    from fastbert.api import embed, evaluate, finetune, predict, prepare, pretrain
    from fastbert.hf import *  # noqa: F403

__all__ = ["InputError", "embed", "evaluate", "finetune", "predict", "prepare", "pretrain"]
__all__ += hf.__all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fastbert' has no attribute {name!r}")
    return getattr(hf if name in hf.__all__ else import_module("fastbert.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
