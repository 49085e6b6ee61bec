"""How to read a user's tables and labels. Light to import, so that `--help` answers at once."""

from dataclasses import dataclass, field
from typing import Literal

from fastbert.errors import InputError, require

ChoiceLabel = Literal["from_0", "from_1", "letter", "text"]
DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "bar": "|", "none": ""}

TEXT_HELP = "The columns of text, by name or by number from 1: one, a pair, or a prompt and then its choices."
NAMES_HELP = "What the labels 0, 1, ... stand for, where the data does not say."
NO_LABEL_HELP = "Values that mean that a row has no label. By default -1, NA and the like; '' makes them classes."


@dataclass(kw_only=True)
class TableSettings:
    header: bool | None = None
    """Whether a CSV or TSV file has a row of column names. Needed only where the file leaves it in doubt."""
    delimiter: str | None = None
    """What divides its cells: tab, comma, semicolon, bar, any one character, or none for one text a row."""
    quoted: bool | None = None
    """Whether double quotes enclose cells, as spreadsheets write them. With false they are part of the text."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark, such as gbk, big5 or cp1252."""

    def __post_init__(self) -> None:
        mark = self.delimiter
        require(
            mark is None or mark in DELIMITERS or (len(mark) == 1 and mark not in '"\r\n'),
            f"--delimiter must be tab, comma, semicolon, bar, none or one character, not {mark!r}",
        )
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding {self.encoding} is unknown: try gbk, big5 or cp1252") from None


@dataclass(kw_only=True)
class TextSettings(TableSettings):
    text: list[str] = field(default_factory=list, metadata={"help": TEXT_HELP})


@dataclass(kw_only=True)
class LabelSettings(TextSettings):
    label: str | None = None
    """The column of labels, by name or by number from 1. For multilabel also several, joined by commas."""
    label_names: list[str] = field(default_factory=list, metadata={"help": NAMES_HELP})
    no_label: list[str] = field(default_factory=list, metadata={"help": NO_LABEL_HELP})
    choice_label: ChoiceLabel | None = None
    """How a label gives the right choice. Needed only where the labels leave it in doubt."""
