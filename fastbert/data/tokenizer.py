"""Loads and compares WordPiece tokenizers."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers.models import WordPiece
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerBase

from fastbert.data.read.files import open_text
from fastbert.errors import InputError, first_line, require

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def load_tokenizer(name_or_path: str | Path, cased: bool | None = None) -> PreTrainedTokenizerBase:
    """From a hub name, a folder or a vocab.txt. `cased` overrides the tokenizer's own casing."""
    path = Path(name_or_path)
    described = any((path / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))
    if path.is_file() or (not described and (path / "vocab.txt").exists()):
        return read_vocabulary(path if path.is_file() else path / "vocab.txt", cased)
    require(described or not path.is_dir(), f"{path} holds no tokenizer: it has no tokenizer.json or vocab.txt")
    require(described or not str(name_or_path).startswith((".", "/")), f"{name_or_path}: no such tokenizer folder")
    casing = {} if cased is None else {"do_lower_case": not cased}
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(name_or_path), trust_remote_code=False, **casing)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"cannot load a tokenizer from {name_or_path}: {first_line(error)}") from error
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    require(isinstance(model, WordPiece), f"the tokenizer of {name_or_path} is not WordPiece, which BERT needs")
    # With no vocabulary file, transformers makes a tokenizer of the special tokens alone.
    require(len(tokenizer) > len(tokenizer.all_special_ids), f"{name_or_path} holds no tokenizer vocabulary")
    for role in ("unk", "cls", "sep", "mask"):
        require(getattr(tokenizer, f"{role}_token"), f"the tokenizer of {name_or_path} has no {role} token")
    return tokenizer


def read_vocabulary(path: Path, cased: bool | None) -> PreTrainedTokenizerBase:
    with open_text(path, advice="save it as UTF-8") as lines:
        # Not splitlines() or strip(): the Chinese vocabulary has U+2028 inside tokens.
        tokens = lines.read().rstrip("\n").split("\n")
    missing = [token for token in SPECIAL_TOKENS if token not in tokens]
    require(not missing, f"{path} is not a BERT vocabulary of one token a line: it lacks {', '.join(missing)}")
    require(len(tokens) > len(SPECIAL_TOKENS), f"{path} holds only special tokens")
    if cased is None:
        # Lower-casing would make tokens with capitals unreachable. Markers such as [CLS] and <S> say nothing.
        cased = any(token != token.lower() and token.isalnum() for token in tokens)
    return bert_tokenizer(tokens, cased)


def bert_tokenizer(tokens: Sequence[str], cased: bool) -> PreTrainedTokenizerBase:
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}, do_lower_case=not cased)


def is_cased(tokenizer: PreTrainedTokenizerBase) -> bool:
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer is None or "A" in normalizer.normalize_str("A")


def tokenizer_difference(a: PreTrainedTokenizerBase, b: PreTrainedTokenizerBase) -> str | None:
    """Why ids made by one would mean something else to the other, or None."""
    if len(a) != len(b):
        return f"one has {len(a):,} tokens and the other {len(b):,}"
    if a.get_vocab() != b.get_vocab():
        return "their vocabularies differ"
    if is_cased(a) != is_cased(b):
        return "one is cased and the other is not (see `fastbert prepare --cased`)"
    return None


def plain_definition(tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokenizer as JSON for the tokenizers library, less any saved truncation, which would lose text."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    return json.dumps(definition | {"truncation": None, "padding": None, "post_processor": None})
