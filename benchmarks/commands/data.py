from dataclasses import dataclass, field

from benchmarks import plans
from benchmarks.results import ResultSettings, record


@dataclass(kw_only=True)
class Settings(ResultSettings):
    """Time `prepare` beside Hugging Face's tokenizer, and batch making beside its collator."""

    english: list[str] = field(default_factory=list, metadata={"help": "Text to use in place of the built-in."})
    chinese: list[str] = field(default_factory=list, metadata={"help": "The same for Chinese."})
    quick: bool = False
    """Use very little text: this shows that it runs, and no more."""


def run(settings: Settings) -> None:
    record([plans.data(settings.quick, settings.english, settings.chinese)], settings)
