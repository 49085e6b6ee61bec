"""How to read a user's file of examples. Light to import, so that `--help` answers at once."""

import codecs
from dataclasses import dataclass, field

from fastbert.errors import InputError, require

TEXT_HELP = "The columns of text, by name or by number from 1: one, a pair, or a prompt and then its choices."


@dataclass(kw_only=True)
class FileSettings:
    text: list[str] = field(default_factory=list, metadata={"help": TEXT_HELP})
    header: bool | None = None
    """Whether a table has a row of column names. By default its first rows decide."""
    encoding: str = "utf-8"
    """Of the files, such as gbk or cp1252."""

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not a known encoding") from None


@dataclass(kw_only=True)
class LabelSettings(FileSettings):
    label: str | None = None
    """The column of labels, by name or by number from 1."""


@dataclass(kw_only=True)
class AnswerSettings:
    no_answer: bool | None = None
    """Whether a question may get no answer. By default true if fastbert trained the model on such questions."""
    max_answer_len: int | None = None
    """The most tokens in an answer. By default 30, or the longest that fastbert trained the model on."""

    def answer_options(self) -> dict[str, int | None]:
        length = self.max_answer_len
        require(length is None or length > 0, f"--max_answer_len must be above 0, not {length}")
        return {"no_answer": self.no_answer, "max_answer_len": length}
