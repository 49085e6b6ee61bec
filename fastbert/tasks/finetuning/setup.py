"""From names and paths to a model and examples that are known to fit each other."""

import hashlib
from dataclasses import replace
from typing import Any

import torch

from fastbert.data.labelled.settings import LabelSettings
from fastbert.data.labelled.source import Source
from fastbert.data.tokenizer import load_tokenizer
from fastbert.model.loading import check_fits, load_config, load_model
from fastbert.tasks.finetuning.inputs import Splitter
from fastbert.tasks.finetuning.sentences import Classify, Regress

TASKS: dict[str, Any] = {"classify": Classify, "regress": Regress}
