"""What a model remembers of its training, under one key of its config.json that transformers ignores."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from fastbert.errors import require

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Options:
    """They hold for every file that the model is given later. The defaults serve models from elsewhere."""

    columns: dict[str, list[str]] = field(default_factory=dict)
    """The names of the training table's text and label columns."""
    column_numbers: dict[str, list[int]] = field(default_factory=dict)
    """If it had no names, their numbers from 0, which hold for tables of the same `width`."""
    width: int = 0
    sorted_labels: bool = False
    """The labels are in the alphabet's order, so a data set's own numbers for them cannot be known."""
    no_label: list[str] = field(default_factory=list)
    label_type: str = "str"
    """Or number or bool: what the training data's labels were, and Python's callers get back."""
    decimal_comma: bool = False
    choice_label: str | None = None
    positive_class: int | None = None
    """Of two classes, the one whose F1 is reported."""
    reranks: bool = False
    """Its one logit was trained on 0/1 labels."""
    from_spans: bool = False
    """It was trained on raw text, in which scripts that need no spaces were tagged a character at a time."""
    whole_handles: bool = False
    """In that text each link, @name and #tag was one word, since no entity began or ended inside one."""
    seq_len: int | None = None
    windows: bool = False
    """A long text is classified from all its windows, and not cut."""
    stride: int = 128
    no_answer: bool = False
    max_answer_len: int = 30
    pretrained: bool = False
    """It came from `fastbert pretrain`, and so may have seen any corpus's training documents."""

    def save(self, config: Any) -> None:
        config.fastbert = {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def load(cls, config: Any, name: str) -> "Options":
        saved = getattr(config, "fastbert", None)
        if saved is None:
            return cls()
        version = saved.get("format_version") if isinstance(saved, dict) else None
        require(version == FORMAT_VERSION, f"--model {name} has format version {version}: upgrade fastbert to read it")
        # Before this key was saved, labels were always sorted.
        saved = {"sorted_labels": True} | saved
        return cls(**{option.name: saved[option.name] for option in fields(cls) if option.name in saved})
