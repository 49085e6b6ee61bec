"""New BERTs by size, saved models by name or path, and what a config says of its model."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import transformers
from safetensors import SafetensorError
from transformers import BertConfig
from transformers.utils import logging as transformers_logging

from fastbert.errors import InputError, first_line, require
from fastbert.model.families import FAMILIES, Family, Steps, embedding_parts, family_of, output_layer
from fastbert.model.randomness import own_random_numbers
from fastbert_kernels.varlen_attention.launch import MAX_HEAD_SIZE

Head = Literal[
    "PreTraining", "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice"
]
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


def unsupported(config: Any, family: Family) -> str | None:
    """Why the packed encoder cannot compute this model, if it cannot."""
    if getattr(config, "is_decoder", False) or getattr(config, "add_cross_attention", False):
        return "it is a decoder"
    if (activation := getattr(config, family.activation)) not in ("gelu", "gelu_python"):
        return f"its activation is {activation}, not exact GELU"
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


def load_config(name: str, **changes: Any) -> Any:
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        hint = f": try {Path(name) / 'model'}" if (Path(name) / "model").is_dir() else ""
        raise InputError(f"--model {name} is not a model folder, which has a config.json{hint}")
    with _reading(name):
        fields, _ = BertConfig.get_config_dict(name)
        # Google's first releases name no type.
        kind = fields.get("model_type", "bert")
        require(kind in FAMILIES, f"--model {name} is {kind}, not of BERT's family: {', '.join(FAMILIES)}")
        config = getattr(transformers, f"{FAMILIES[kind].name}Config").from_dict(fields | changes)
    reason = unsupported(config, FAMILIES[kind])
    require(not reason, f"--model {name} cannot be run: {reason}")
    return config


def model_class(config: Any, head: Head | None) -> Any:
    """transformers' class with that head, or with none. Without next sentences, pre-training is the masked LM."""
    family = FAMILIES[config.model_type]
    if head == "PreTraining" and not family.next_sentence:
        head = "MaskedLM"
    return getattr(transformers, f"{family.name}For{head}" if head else f"{family.name}Model")


def saved_head(config: Any) -> Head | None:
    """The head that the model was saved with, by its config."""
    architecture = (config.architectures or [""])[0]
    return next((head for head in get_args(Head) if architecture.endswith(head)), None)


def load_model(
    stock_class: Any, name: str, config: Any, generator: torch.Generator | None = None, **options: Any
) -> tuple[Any, set[str]]:
    """The model in fp32, and the names of the head's parameters that had to start from random values."""
    with _reading(name), own_random_numbers(generator or torch.Generator()):
        # On a GPU, transformers would otherwise fetch a GELU from the hub and run it.
        model, report = stock_class.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, use_kernels=False, **options
        )
    fresh = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}
    lost = sorted(key for key in fresh if "embeddings" in key or f"{family_of(model).stack}.layer." in key)
    require(not lost, f"--model {name} lacks {len(lost)} of the encoder's weights, such as {lost[:1]}")
    summaries = {getattr(child, "summary_type", "first") for child in model.children()} - {"first"}
    require(not summaries, f"--model {name} cannot be run: its summary_type is {''.join(summaries)}, not first")
    return model, fresh


def reset_head(model: Any, generator: torch.Generator | None = None) -> None:
    """Draw the head's last linear map anew: one for other labels can have the same shape."""
    layer = output_layer(model)
    torch.nn.init.normal_(layer.weight, std=model.config.initializer_range, generator=generator)
    torch.nn.init.zeros_(layer.bias)


def _prefixes(model: Any, steps: Steps) -> tuple[str, ...]:
    return tuple(f"{step.replace('base_model', model.base_model_prefix)}." for step in steps if isinstance(step, str))


def masked_lm_prefixes(model: Any) -> tuple[str, ...]:
    """How the names of that head's parameters begin, for `str.startswith`."""
    return _prefixes(model, family_of(model).masked_lm)


def next_sentence_prefixes(model: Any) -> tuple[str, ...]:
    """The same for next-sentence prediction, with the pooler. There are none if the family has no such head."""
    return _prefixes(model, family_of(model).next_sentence)


def has_segments(config: Any) -> bool:
    """Whether the model can tell a pair's texts apart by their token_type_ids."""
    return getattr(config, "type_vocab_size", 0) > 1


def has_next_sentence(config: Any) -> bool:
    """Whether the model's class for pre-training predicts next sentences. Its checkpoint may still lack that head."""
    return bool(FAMILIES[config.model_type].next_sentence) and has_segments(config)


def usable_positions(config: Any) -> int:
    """The most tokens that a sequence can have."""
    unused = config.pad_token_id + 1 if FAMILIES[config.model_type].counts_positions else 0
    return config.max_position_embeddings - unused


def lengthen(model: Any, positions: int) -> None:
    """Repeats the learnt positions, which keeps what the model knows of neighbours (Beltagy et al., 2020)."""
    config, table = model.config, embedding_parts(model.base_model).positions
    unused = config.max_position_embeddings - usable_positions(config)
    rows = torch.cat([torch.arange(unused), unused + torch.arange(positions) % usable_positions(config)])
    table.weight = torch.nn.Parameter(table.weight.detach()[rows])
    table.num_embeddings = config.max_position_embeddings = len(rows)


def set_dropout(config: Any, rate: float) -> None:
    """Every rate of the encoder and the heads. A rate of None already follows the others."""
    for setting in FAMILIES[config.model_type].dropouts:
        if getattr(config, setting) is not None:
            setattr(config, setting, rate)


def check_fits(config: Any, name: str, seq_len: int, vocabulary: int, pairs: bool) -> None:
    """`pairs` are those of next-sentence prediction."""
    positions = usable_positions(config)
    require(seq_len <= positions, f"--seq_len {seq_len} is beyond the {positions} positions of --model {name}")
    require(
        vocabulary <= config.vocab_size,
        f"the tokenizer has {vocabulary} tokens, but --model {name} has embeddings for {config.vocab_size}",
    )
    lack = "one segment embedding, and pairs need two" if FAMILIES[config.model_type].next_sentence else "no such head"
    require(has_next_sentence(config) or not pairs, f"--nsp true: --model {name} has {lack}")
