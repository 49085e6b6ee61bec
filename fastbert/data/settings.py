"""Settings for reading text and for making examples. Light to import, so that `--help` answers at once."""

from dataclasses import dataclass, field
from typing import Literal

from fastbert.errors import require
from fastbert.tables.settings import TableSettings

Split = Literal["train", "heldout", "all"]
Format = Literal[
    "auto", "text", "wrapped", "gutenberg", "wikiextractor", "wikitext",
    "jsonl", "json", "parquet", "arrow", "csv", "tsv", "xlsx",
]  # fmt: skip

SHORTEST_ROW = 8


@dataclass(kw_only=True)
class ExampleSettings:
    seq_len: int = 128
    """The most tokens in an example, [CLS] and [SEP] included."""
    whole_word: bool = False
    """Mask all the tokens of a word together."""
    mask_rate: float = 0.15
    """The share of tokens that the model must predict."""
    nsp: bool | None = None
    """Make pairs for next-sentence prediction, or with false full rows. By default pairs, but for RoBERTa's kind."""
    seed: int = 0
    """Decides every random choice."""

    def __post_init__(self) -> None:
        require(self.seq_len >= SHORTEST_ROW, f"--seq_len must be at least {SHORTEST_ROW}, not {self.seq_len}")
        require(0 < self.mask_rate < 1, f"--mask_rate must lie between 0 and 1, such as 0.15, not {self.mask_rate}")
        require(0 <= self.seed < 2**63, f"--seed must be from 0 to 2^63 - 1, not {self.seed}")


@dataclass(kw_only=True)
class ReadSettings(TableSettings):
    format: Format = "auto"
    """How the files are laid out. `text` has a sentence or a paragraph a line; `wrapped` is hard-wrapped."""
    documents: Literal["auto", "file", "paragraph"] | int = "auto"
    """What one document is: what the format says, a file, a paragraph (line), or this many paragraphs."""
    column: str = "text"
    """The column or key that holds the text in tables and JSON, in any letter case."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.documents, str) or self.documents > 0, "--documents must be at least 1")


@dataclass(kw_only=True)
class PrepareSettings(ReadSettings):
    """Turn raw text into a corpus. Run it again to pick up after an interruption."""

    text: list[str] = field(metadata={"positional": True, "help": "Files, folders or globs."})
    output: str
    """A new or empty folder for the corpus."""
    tokenizer: str | None = None
    """A tokenizer of the BERT family: a hub name, a folder or a vocab.txt."""
    vocab_size: int | None = None
    """Train a tokenizer of this many tokens, in place of --tokenizer."""
    cased: bool | None = None
    """Keep capitals. By default a trained tokenizer does not, and a given one stays as it is."""
    workers: int | None = None
    """Processes for each rank. By default every core is used."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(bool(self.tokenizer) == (self.vocab_size is None), "give one of --tokenizer and --vocab_size")
        require(self.vocab_size is None or 16 <= self.vocab_size <= 2**24, "--vocab_size must be from 16 to 16,777,216")
        require(self.workers is None or self.workers > 0, "--workers must be at least 1")
