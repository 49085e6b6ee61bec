"""Loads, compares and trains tokenizers."""

import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import WordPieceTrainer
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerBase
from transformers.utils import cached_file

from fastbert.errors import InputError, first_line, require
from fastbert.files import user_path
from fastbert.tables.read.files import open_text

log = logging.getLogger(__name__)

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
DESCRIPTIONS = ("tokenizer.json", "tokenizer_config.json")
OTHER_VOCABULARIES = ("vocab.json", "sentencepiece.bpe.model")
GAP = re.compile(r"\[no token \d+\]")
CHARACTER_COVERAGE = 0.9995


def load_tokenizer(name_or_path: str | Path, cased: bool | None = None) -> PreTrainedTokenizerBase:
    """From a hub name, a folder or a vocab.txt. `cased` overrides the tokenizer's own casing."""
    path = user_path(name_or_path)
    described = any((path / name).exists() for name in DESCRIPTIONS + OTHER_VOCABULARIES)
    if path.is_file() or (not described and (path / "vocab.txt").exists()):
        return _read_vocabulary(path if path.is_file() else path / "vocab.txt", cased)
    require(described or not path.is_dir(), f"{path} holds no tokenizer: it has no tokenizer.json or vocab.txt")
    require(described or not str(name_or_path).startswith((".", "/", "~")), f"{name_or_path}: no such tokenizer folder")
    try:
        tokenizer = _from_pretrained(str(path), cased)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"cannot load a tokenizer from {name_or_path}: {first_line(error)}") from error
    name = f"the tokenizer of {name_or_path}"
    require(hasattr(tokenizer, "backend_tokenizer"), f"{name} is not one that the tokenizers library runs")
    # With no vocabulary file, transformers makes a tokenizer of the special tokens alone.
    require(len(tokenizer) > len(tokenizer.all_special_ids), f"{name_or_path} holds no tokenizer vocabulary")
    for role in ("unk", "cls", "sep", "mask"):
        require(getattr(tokenizer, f"{role}_token"), f"{name} has no {role} token, which BERT needs")
    require(cased in (None, is_cased(tokenizer)), f"the casing of {name} cannot be changed: leave out --cased")
    return _fill_gaps(tokenizer)


def _from_pretrained(name: str, cased: bool | None) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not isinstance(getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None), BertNormalizer):
        return tokenizer
    if cased is None:
        cased = _stated_casing(name)
    if cased is None:
        cased = _has_capitals(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False))
    if cased == is_cased(tokenizer):
        return tokenizer
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False, do_lower_case=not cased)


def _stated_casing(name: str) -> bool | None:
    """Where no file states it, transformers lower-cases whatever the vocabulary is."""

    def read(file: str) -> dict:
        try:
            return json.loads(Path(cached_file(name, file, local_files_only=True) or "").read_bytes())
        except OSError:
            return {}

    lower = read("tokenizer_config.json").get("do_lower_case")
    if lower is None:
        lower = (read("tokenizer.json").get("normalizer") or {}).get("lowercase")
    return None if lower is None else not lower


def _has_capitals(tokens: Iterable[str]) -> bool:
    """Lower-casing would make such tokens unreachable. Markers such as [CLS] and <S> say nothing."""
    return any(token != token.lower() and token.isalnum() for token in tokens)


def _read_vocabulary(path: Path, cased: bool | None) -> PreTrainedTokenizerBase:
    with open_text(path, advice="save it as UTF-8") as lines:
        # Not splitlines() or strip(): the Chinese vocabulary has U+2028 inside tokens.
        tokens = lines.read().rstrip("\n").split("\n")
    missing = [token for token in SPECIAL_TOKENS if token not in tokens]
    require(not missing, f"{path} is not a BERT vocabulary of one token a line: it lacks {', '.join(missing)}")
    require(len(set(tokens)) > len(SPECIAL_TOKENS), f"{path} holds only special tokens")
    return bert_tokenizer(tokens, _has_capitals(tokens) if cased is None else cased)


def bert_tokenizer(tokens: Sequence[str], cased: bool, strip_accents: bool | None = None) -> PreTrainedTokenizerBase:
    """By default an uncased one strips accents, as Google's do."""
    numbers = {token: number for number, token in enumerate(tokens)}
    return _fill_gaps(BertTokenizer(vocab=numbers, do_lower_case=not cased, strip_accents=strip_accents))


def _fill_gaps(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A repeated line of vocab.txt takes its last number, which leaves len(tokenizer) below the highest id.

    Each unused number gets a token that no text gives, as it holds spaces.
    """
    backend = tokenizer.backend_tokenizer
    if isinstance(model := backend.model, WordPiece):
        numbers = backend.get_vocab(with_added_tokens=False)
        if gaps := set(range(max(numbers.values(), default=0))) - set(backend.get_vocab().values()):
            backend.model = WordPiece(
                numbers | {f"[no token {number}]": number for number in gaps},
                unk_token=model.unk_token,
                continuing_subword_prefix=model.continuing_subword_prefix,
                max_input_chars_per_word=model.max_input_chars_per_word,
            )
    return tokenizer


def ordinary_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Those that text can give, less the unknown token. In ascending order."""
    ids = {number for token, number in tokenizer.get_vocab().items() if not GAP.fullmatch(token)}
    return sorted(ids - set(tokenizer.all_special_ids))


def _normalized(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer.normalize_str(text) if normalizer else text


def is_cased(tokenizer: PreTrainedTokenizerBase) -> bool:
    return "A" in _normalized(tokenizer, "A")


def marks_segments(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a pair is [CLS] A [SEP] B [SEP], as next-sentence prediction has it. RoBERTa's has two separators."""
    return tokenizer.num_special_tokens_to_add(pair=True) <= 3


def tokenizer_difference(a: PreTrainedTokenizerBase, b: PreTrainedTokenizerBase) -> str | None:
    """Why ids made by one would mean something else to the other, or None."""
    if len(a) != len(b):
        return f"one has {len(a):,} tokens and the other {len(b):,}"
    if a.get_vocab() != b.get_vocab():
        return "their vocabularies differ"
    if is_cased(a) != is_cased(b):
        return "one is cased and the other is not (see `fastbert prepare --cased`)"
    if _normalized(a, "é").isascii() != _normalized(b, "é").isascii():
        return "one strips accents and the other does not"
    return None


def plain_definition(tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokenizer as JSON for the tokenizers library, less any saved truncation, which would lose text."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    return json.dumps(definition | {"truncation": None, "padding": None, "post_processor": None})


def prose_definition(tokenizer: PreTrainedTokenizerBase) -> str:
    """The same for raw prose. Only the tokens with a role, such as [SEP], are special: the other added ones are not."""
    definition, roles = json.loads(plain_definition(tokenizer)), set(tokenizer.special_tokens_map.values())
    for added in definition["added_tokens"]:
        added["special"] = added["content"] in roles
    if definition["model"]["type"] == "Unigram":
        # It has them among its pieces too, and would find them in a text whatever it is told. No word holds a space.
        for piece in definition["model"]["vocab"]:
            piece[0] += " " * (piece[0] in roles)
        for added in definition["added_tokens"]:
            added["content"] += " " * added["special"]
    return json.dumps(definition)


def add_prefix_space(backend: Tokenizer) -> bool:
    """Has byte-level BPE spell a text's first word as it does the others. False for other kinds, which do already."""
    if is_byte_level := isinstance(backend.pre_tokenizer, ByteLevel):
        backend.pre_tokenizer.add_prefix_space = True
    return is_byte_level


def train_vocabulary(texts: Callable[[], Iterable[str]], size: int, cased: bool) -> list[str]:
    """WordPiece tokens, which are the same on every run. `texts` is called twice."""
    tokenizer = trained_tokenizer(SPECIAL_TOKENS, cased).backend_tokenizer
    alphabet = _choose_alphabet(tokenizer, texts(), size - len(SPECIAL_TOKENS))
    if not alphabet:
        return SPECIAL_TOKENS
    log.info("Training a vocabulary of %s tokens", f"{size:,}")
    characters = [piece for piece in alphabet if len(piece) == 1]
    trainer = WordPieceTrainer(
        vocab_size=size,
        # The trainer breaks ties by id, and numbers "##" pieces in hash order unless it is handed them first.
        special_tokens=SPECIAL_TOKENS + alphabet,
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=log.isEnabledFor(logging.INFO) and sys.stderr.isatty(),
    )
    tokenizer.train_from_iterator(texts(), trainer)
    numbers = tokenizer.get_vocab(with_added_tokens=False)
    return sorted(numbers, key=numbers.get)


def trained_tokenizer(tokens: Sequence[str], cased: bool) -> PreTrainedTokenizerBase:
    """Stripping accents takes every combining mark: kana voicing, Indic and Thai vowels, Vietnamese tones."""
    return bert_tokenizer(tokens, cased, strip_accents=False)


def _choose_alphabet(tokenizer: Tokenizer, texts: Iterable[str], room: int) -> list[str]:
    """The one-character pieces. Rare characters get in only while the alphabet is under a quarter of `room`."""

    def words(text: str) -> list[str]:
        return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))]

    written: Counter[str] = Counter()
    for text in texts:
        written.update(text)
    counts: Counter[str] = Counter()
    for character, count in written.items():
        for normalized in "".join(words(character)):
            counts[normalized] += count

    alphabet: list[str] = []
    uncovered = CHARACTER_COVERAGE * counts.total()
    for character in sorted(counts, key=lambda character: (-counts[character], character)):
        joins_words = len(words(f"a{character}")) == 1
        pieces = [character, f"##{character}"] if joins_words else [character]
        if len(alphabet) + len(pieces) > (room if uncovered > 0 else room // 4):
            break
        alphabet += pieces
        uncovered -= counts[character]
    return sorted(alphabet)
