"""A prepared corpus, memory-mapped and checked for damage. docs/formats.md describes the format."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from fastbert.errors import InputError, first_line, require
from fastbert.files import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

VERSION = 2
MANIFEST = "corpus.json"
WORK_FOLDER = "unfinished-parts"
INT64, CRC = np.dtype("<i8"), np.dtype("<u4")
ARRAYS = ("tokens", "sentences", "documents", "order")
BLOCK_BYTES = 1 << 15
CHECKED_WHOLE_BYTES = 1 << 27
BLOCKS_PROBED = 256


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = VERSION
    fingerprint: str
    token_bytes: int
    tokens: int
    unknown_tokens: int
    sentences: int
    documents: int
    groups: int
    heldout_documents: int
    heldout_tokens: int
    heldout_by_rule: bool = False
    """Whether each document's text alone decided its split. Two such corpora agree on every document they share."""
    crc32: dict[str, int] = field(default_factory=dict)
    """Of each small file. Version 1 has none."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            require(folder.exists(), f"{folder}: no such corpus; make one with `fastbert prepare`")
            require(not (folder / WORK_FOLDER).exists(), f"{folder} is unfinished: run its `fastbert prepare` again")
            raise InputError(f"{folder} is not a prepared corpus: make one with `fastbert prepare`")
        try:
            fields = json.loads(path.read_bytes())
            version = fields["version"]
            require(version <= VERSION, f"{folder} has corpus format {version}, which needs a newer fastbert")
            manifest = cls(**fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(damaged(path)) from error
        typed = all(type(value) is cls.__annotations__[name] for name, value in fields.items() if name != "crc32")
        require(typed and manifest.token_bytes in (2, 4) and isinstance(manifest.crc32, dict), damaged(path))
        return manifest

    def pairing_fault(self) -> str | None:
        """Why next-sentence prediction would be meaningless, and what mends it."""
        if self.sentences >= 1.5 * self.documents:
            return None
        return (
            "most documents are one sentence, so there is no next sentence to predict: train with --nsp false, "
            "or if the lines follow on from each other, prepare with --documents 50 or --documents file"
        )


def damaged(path: Path, how: str = "damaged") -> str:
    return f"{path} is {how}: copy or prepare the corpus again"


def word_bit(token_bytes: int) -> int:
    """The top bit of a stored token, set if it continues a word. The bits below it are the id."""
    return 1 << (8 * token_bytes - 1)


def fingerprint(vocabulary: Mapping[str, int], cased: bool, array_digests: list[bytes]) -> str:
    tokenizer = hashlib.sha256(json.dumps([sorted(vocabulary.items()), cased]).encode()).digest()
    return hashlib.sha256(b"".join([tokenizer, *array_digests])).hexdigest()


def _mapped(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    whole = count > 0 and path.is_file() and path.stat().st_size == count * dtype.itemsize
    require(whole, damaged(path, "missing or has the wrong size"))
    return np.asarray(np.memmap(path, dtype, "r"))


class CheckedArray:
    """Each block is checked before its first use, so a large corpus opens at once and damage is never trained on."""

    def __init__(self, path: Path, dtype: np.dtype, count: int) -> None:
        self.path, self.values = path, _mapped(path, dtype, count)
        self.block = BLOCK_BYTES // dtype.itemsize
        self.unchecked = np.ones(-(-count // self.block), bool)
        self.all_checked = False

    def check_with(self, is_whole: Callable[[int, np.ndarray], bool]) -> None:
        """Checks a small array at once, and blocks from all over a large one. `is_whole` takes (number, block)."""
        self.is_whole = is_whole
        count = len(self.unchecked)
        small = self.values.nbytes <= CHECKED_WHOLE_BYTES
        self._check(self.block * np.linspace(0, count - 1, count if small else BLOCKS_PROBED).round().astype(np.int64))

    def _check(self, indices: np.ndarray) -> None:
        if self.all_checked:
            return
        blocks = np.clip(indices // self.block, 0, len(self.unchecked) - 1)
        new = np.unique(blocks[self.unchecked[blocks]]).tolist()
        for number in new:
            if not self.is_whole(number, self.values[number * self.block : (number + 1) * self.block]):
                raise InputError(damaged(self.path, f"damaged near byte {number * BLOCK_BYTES:,}"))
            self.unchecked[number] = False
        self.all_checked = bool(new) and not self.unchecked.any()

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        """An index beyond either end gives that end's value."""
        self._check(indices)
        return self.values.take(indices, mode="clip")

    def search(self, targets: np.ndarray) -> np.ndarray:
        """As `searchsorted`. If the values on both sides of its answer are whole, no damage elsewhere misled it."""
        found = np.searchsorted(self.values, targets)
        self._check(np.stack([found - 1, found]))
        return found


class Corpus:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.fingerprint = manifest.fingerprint
        self.word_bit = word_bit(manifest.token_bytes)
        self.tokens = CheckedArray(path / "tokens.bin", np.dtype(f"<u{manifest.token_bytes}"), manifest.tokens)
        self.sentences = CheckedArray(path / "sentences.bin", INT64, manifest.sentences + 1)
        self.documents = CheckedArray(path / "documents.bin", INT64, manifest.documents + 1)
        self.order = CheckedArray(path / "order.bin", INT64, manifest.documents)
        self.groups = _mapped(path / "groups.bin", INT64, 3 * manifest.groups).reshape(-1, 3)
        if manifest.version == 1:
            self._check_version_1()
        else:
            self._check_sums()
        heldout, lengths, sizes = self.groups.T
        totals = [sizes.sum(), sizes @ lengths, sizes @ heldout, sizes @ (lengths * heldout)]
        counts = [manifest.documents, manifest.tokens, manifest.heldout_documents, manifest.heldout_tokens]
        require(totals == counts, damaged(path / "groups.bin", f"at odds with {MANIFEST}, so one is damaged"))

    @classmethod
    def open(cls, path: str | Path) -> "Corpus":
        folder = user_path(path)
        try:
            return cls(folder, Manifest.read(folder))
        except OSError as error:
            raise InputError(f"cannot read the corpus {folder}: {first_line(error)}") from error

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        # transformers takes seconds to import, and a wrong path should be named at once.
        from fastbert.data.tokenizer import load_tokenizer

        return load_tokenizer(self.path)

    def _check_sums(self) -> None:
        for name, crc in self.manifest.crc32.items():
            path = self.path / Path(name).name
            require(path.is_file() and zlib.crc32(path.read_bytes()) == crc, damaged(path, "damaged or missing"))
        arrays = [getattr(self, name) for name in ARRAYS]
        cu_blocks = np.cumsum([len(array.unchecked) for array in arrays])
        tables = np.split(_mapped(self.path / "checksums.bin", CRC, cu_blocks[-1]), cu_blocks[:-1])
        for array, table in zip(arrays, tables, strict=True):
            array.check_with(partial(_has_checksum, table))

    def _check_version_1(self) -> None:
        """It has no checksums. A small corpus is held against its fingerprint, and any against what values can be."""
        try:
            vocabulary = Tokenizer.from_file(str(self.path / "tokenizer.json")).get_vocab()
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise InputError(damaged(self.path / "tokenizer.json", "damaged or missing")) from error
        highest_id = max(vocabulary.values(), default=0)
        self.tokens.check_with(partial(_could_be_tokens, highest_id, vocabulary.get("[PAD]") == 0))
        for array in self.sentences, self.documents:
            array.check_with(partial(_could_be_starts, self.manifest.tokens))
        self.order.check_with(self._agrees_with_groups)
        hashed = [self.tokens.values, self.sentences.values, self.documents.values]
        if sum(values.nbytes for values in hashed) <= 2 * CHECKED_WHOLE_BYTES:
            digests = [hashlib.sha256(values.data).digest() for values in hashed]
            whole = any(fingerprint(vocabulary, cased, digests) == self.fingerprint for cased in (False, True))
            require(whole, damaged(self.path, "damaged, as its files do not give its fingerprint"))

    def _agrees_with_groups(self, number: int, documents: np.ndarray) -> bool:
        """Numbers ascend within a group, and a few are tried for their group's length: each is a read of its own."""
        positions = number * self.order.block + np.arange(len(documents))
        groups = np.searchsorted(self.groups[:, 2].cumsum(), positions, side="right")
        tried = slice(None, None, 1 if self.documents.all_checked else 1024)
        lengths = self.documents[documents[tried] + 1] - self.documents[documents[tried]]
        ascending = (np.diff(documents) > 0) | (np.diff(groups) > 0)
        return bool(ascending.all() and (lengths == self.groups[:, 1].take(groups[tried], mode="clip")).all())


def _has_checksum(table: np.ndarray, number: int, block: np.ndarray) -> bool:
    return zlib.crc32(block.data) == table[number]


def _could_be_tokens(highest_id: int, zero_is_padding: bool, number: int, block: np.ndarray) -> bool:
    """Lost data reads as zeros. No text gives [PAD], and hardly any a whole block of one other token."""
    zeroed = not block.all() if zero_is_padding else block.nbytes == BLOCK_BYTES and not block.any()
    return bool(not zeroed and (block & (word_bit(block.itemsize) - 1)).max() <= highest_id)


def _could_be_starts(tokens: int, number: int, block: np.ndarray) -> bool:
    return bool((np.diff(block) > 0).all() and block[0] >= number and block[-1] <= tokens)
