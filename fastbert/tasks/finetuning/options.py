"""What a fine-tuned model remembers of its training, under one key of its config.json that transformers ignores."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from fastbert.errors import require

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Options:
    """The defaults serve models from elsewhere."""

    columns: dict[str, list[str]] = field(default_factory=dict)
    """The names of the training table's text and label columns."""
    stride: int = 128
    no_answer: bool = False
    max_answer_len: int = 30

    def save(self, config: Any) -> None:
        config.fastbert = {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def load(cls, config: Any, name: str) -> "Options":
        saved = getattr(config, "fastbert", {"format_version": FORMAT_VERSION})
        version = saved.get("format_version") if isinstance(saved, dict) else None
        require(version == FORMAT_VERSION, f"--model {name} has format version {version}: upgrade fastbert to read it")
        return cls(**{option.name: saved[option.name] for option in fields(cls) if option.name in saved})
