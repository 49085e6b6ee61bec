"""How to read a user's examples. Light to import, so that `--help` answers at once."""

from dataclasses import dataclass, field
from typing import Literal

from fastbert.data.settings import TableSettings

ChoiceLabel = Literal["from_0", "from_1", "letter", "text"]

TEXT_HELP = "The columns of text, by name or by number from 1: one, a pair, or a prompt and then its choices."
NAMES_HELP = "What the labels 0, 1, ... stand for, where the data does not say."
NO_LABEL_HELP = "Values that mean that a row has no label. By default -1, NA and the like; '' makes them classes."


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
