"""Fast BERT. The names below load on first use, so that the command line starts without importing torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastbert.hf.classes import (
        BertForMaskedLM,
        BertForMultipleChoice,
        BertForNextSentencePrediction,
        BertForPreTraining,
        BertForQuestionAnswering,
        BertForSequenceClassification,
        BertForTokenClassification,
        BertModel,
        fuse,
    )
    from fastbert.hf.dropin import SlowPathWarning

__all__ = [
    "BertForMaskedLM",
    "BertForMultipleChoice",
    "BertForNextSentencePrediction",
    "BertForPreTraining",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "BertModel",
    "SlowPathWarning",
    "fuse",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fastbert' has no attribute {name!r}")
    return getattr(import_module("fastbert.hf.dropin" if name == "SlowPathWarning" else "fastbert.hf.classes"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
