"""A model's tokenizer as a task uses it: its length, its windows, and what is saved of it."""

import hashlib
import logging
from typing import Any

from fastbert.data.inputs import Splitter
from fastbert.data.tokenizer import add_prefix_space, is_cased, load_tokenizer
from fastbert.errors import require
from fastbert.model import loading
from fastbert.tables.labelled.options import Options
from fastbert.tasks.classify import Classify
from fastbert.tasks.task import Objective

# Room for a pair, with its special tokens.
SHORTEST_SEQUENCE = 8
log = logging.getLogger(__name__)


def load_splitter(name: str, config: Any, seq_len: int | None, usual: int | None = None) -> Splitter:
    """By default at the trained length, or else at the `usual` one: a head fails at positions that it never saw."""
    tokenizer = load_tokenizer(name)
    if not loading.has_segments(config):
        # Saved with the tokenizer, or transformers would look up a segment that the model lacks.
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    if seq_len is None:
        untold = min(tokenizer.model_max_length, usual or tokenizer.model_max_length)
        seq_len = min(Options.load(config, name).seq_len or untold, loading.usable_positions(config))
    require(seq_len >= SHORTEST_SEQUENCE, f"--seq_len must be at least {SHORTEST_SEQUENCE}, not {seq_len}")
    loading.check_fits(config, name, seq_len, len(tokenizer), pairs=False)
    return Splitter(tokenizer, seq_len)


def say_stride(objective: Objective, stride: int | None) -> None:
    """A step of more than a window would skip text, and tags and answers need half a window of context."""
    half = not isinstance(objective, Classify)
    by_default = half and stride == Options.stride
    if stride and not by_default and stride > (longest := objective.splitter.room(1) // (1 + half)):
        log.info(
            "windows start at most %d tokens apart, which is %sa window, whatever --stride", longest, "half " * half
        )


def tokenize_as_trained(tokenizer: Any, seq_len: int, positions: int, words: bool) -> None:
    """So that transformers gives the saved model no more than fits, all that training did, and a space before words."""
    tokenizer.model_max_length = min(max(tokenizer.model_max_length, seq_len), positions)
    if words and add_prefix_space(tokenizer.backend_tokenizer):
        tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True


def tokenizer_fingerprint(tokenizer: Any) -> dict[str, str]:
    """Of what it does and not of its files, which another version of the library would write differently."""
    probe = tokenizer.backend_tokenizer.encode("Élan's 12 北京", add_special_tokens=False).ids
    described = sorted(tokenizer.get_vocab().items()), is_cased(tokenizer), probe
    return {"model's tokenizer": hashlib.sha256(ascii(described).encode()).hexdigest()}
