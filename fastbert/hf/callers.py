"""Callers that are known to mask padded positions, which then need not be computed.

They are found on the call stack, so nothing in them is patched, and the same model called from anywhere else gives
every position. A caller that is not recognized only costs time.
"""

import inspect
from typing import Any

from torch import nn

PIPELINES = ("transformers.pipelines.fill_mask", "transformers.pipelines.token_classification")
SENTENCE_TRANSFORMERS = "sentence_transformers."
POOLINGS = ("Pooling", "SpladePooling")
# These hand a model's output on, unread.
GO_BETWEENS = ("fastbert.hf.", "torch.", "peft.", "accelerate.", SENTENCE_TRANSFORMERS)


def caller_masks_padding() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(GO_BETWEENS):
            return module in PIPELINES
        if module.startswith(SENTENCE_TRANSFORMERS) and isinstance(owner := frame.f_locals.get("self"), nn.Sequential):
            return _pools_at_once(*owner)
        frame = frame.f_back
    return False


def _pools_at_once(*modules: Any) -> bool:
    """Whether a SentenceTransformer is one model, then pooling, and has no module of the user's own."""
    names = [type(module).__name__ for module in modules]
    stock = all(type(module).__module__.startswith(SENTENCE_TRANSFORMERS) for module in modules)
    return stock and len(names) > 1 and names[1] in POOLINGS
