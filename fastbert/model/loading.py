"""New BERTs by size, and saved ones by name or path."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import BertConfig
from transformers.utils import logging as transformers_logging

from fastbert.errors import InputError, first_line, require
from fastbert_kernels.varlen_attention.launch import MAX_HEAD_SIZE

# Layers and width, from Devlin et al. (2018) and Turc et al. (2019). Heads are 64 wide.
SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


def sized_config(size: str, **options: Any) -> BertConfig:
    layers, width = SIZES[size]
    options |= {"hidden_size": width, "num_attention_heads": width // 64, "intermediate_size": 4 * width}
    return BertConfig(num_hidden_layers=layers, **options)


def unsupported(config: Any) -> str | None:
    """Why the packed encoder cannot compute this model, if it cannot."""
    if config.is_decoder or config.add_cross_attention:
        return "it is a decoder"
    if config.hidden_act not in ("gelu", "gelu_python"):
        return f"its activation is {config.hidden_act}, not exact GELU"
    if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
        return f"its position embeddings are {kind}, not absolute"
    if config.hidden_size // config.num_attention_heads > MAX_HEAD_SIZE:
        return f"its heads are wider than {MAX_HEAD_SIZE}"
    return None


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its bars and load reports would bury a one-line message. Callers report missing weights themselves."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError(f"--model {name}: its weights are damaged: {first_line(error)}") from error
    except Exception as error:
        # The hub, JSON, pickle and torch each raise their own kinds.
        if Path(name).exists():
            raise InputError(f"--model {name}: cannot be read: {first_line(error)}") from error
        raise InputError(f"--model {name} is no folder, and the hub gave none: {first_line(error)}") from error


def load_config(name: str, **changes: Any) -> BertConfig:
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        hint = f": try {Path(name) / 'model'}" if (Path(name) / "model").is_dir() else ""
        raise InputError(f"--model {name} is not a model folder, which has a config.json{hint}")
    with _reading(name):
        fields, _ = BertConfig.get_config_dict(name)
        # Google's first releases name no type.
        require(fields.get("model_type", "bert") == "bert", f"--model {name} is {fields.get('model_type')}, not BERT")
        config = BertConfig.from_dict(fields | changes)
    require(not unsupported(config), f"--model {name} cannot be run: {unsupported(config)}")
    return config


def load_model(model_class: Any, name: str, config: BertConfig, **options: Any) -> tuple[Any, set[str]]:
    """The model in fp32, and the names of the head's parameters that had to start from random values."""
    with _reading(name):
        model, report = model_class.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    fresh = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}
    lost = sorted(key for key in fresh if "embeddings." in key or "encoder." in key)
    require(not lost, f"--model {name} lacks {len(lost)} of the encoder's weights, such as {lost[:1]}")
    return model, fresh


def check_fits(config: BertConfig, name: str, seq_len: int, vocabulary: int, pairs: bool) -> None:
    positions = config.max_position_embeddings
    require(seq_len <= positions, f"--seq_len {seq_len} is beyond the {positions} positions of --model {name}")
    require(
        vocabulary <= config.vocab_size,
        f"the tokenizer has {vocabulary} tokens, but --model {name} has embeddings for {config.vocab_size}",
    )
    require(config.type_vocab_size > 1 or not pairs, f"--model {name} has one segment embedding, and pairs need two")
