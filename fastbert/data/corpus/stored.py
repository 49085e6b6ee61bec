"""A prepared corpus, memory-mapped. docs/data.md describes the format."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastbert.errors import InputError, first_line, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

VERSION = 1
MANIFEST = "corpus.json"
WORK_FOLDER = "unfinished-parts"
OFFSET = np.dtype("<i8")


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
            return cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({first_line(error)}): prepare the corpus again") from error

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def pairing_fault(self) -> str | None:
        """Why next-sentence prediction would be meaningless, and what mends it."""
        if self.sentences >= 1.5 * self.documents:
            return None
        return (
            "most documents are one sentence, so there is no next sentence to predict: train with --nsp false, "
            "or if the lines follow on from each other, prepare with --documents 50 or --documents file"
        )


def word_bit(token_bytes: int) -> int:
    """The top bit of a stored token, set if it continues a word. The bits below it are the id."""
    return 1 << (8 * token_bytes - 1)


def map_array(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    whole = path.is_file() and path.stat().st_size == count * dtype.itemsize
    require(whole, f"{path} is missing or has the wrong size: copy or prepare the corpus again")
    return np.asarray(np.memmap(path, dtype, "r"))


class Corpus:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.fingerprint = manifest.fingerprint
        self.word_bit = word_bit(manifest.token_bytes)
        self.tokens = map_array(path / "tokens.bin", np.dtype(f"<u{manifest.token_bytes}"), manifest.tokens)
        self.sentences = map_array(path / "sentences.bin", OFFSET, manifest.sentences + 1)
        self.documents = map_array(path / "documents.bin", OFFSET, manifest.documents + 1)
        self.order = map_array(path / "order.bin", OFFSET, manifest.documents)
        self.groups = map_array(path / "groups.bin", OFFSET, 3 * manifest.groups).reshape(-1, 3)

    @classmethod
    def open(cls, path: str | Path) -> "Corpus":
        return cls(Path(path), Manifest.read(Path(path)))

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        # transformers takes seconds to import, and a wrong path should be named at once.
        from fastbert.data.tokenizer import load_tokenizer

        return load_tokenizer(self.path)
