from dataclasses import dataclass
from pathlib import Path

from benchmarks.parts import ROOT


@dataclass(kw_only=True)
class Settings:
    """Rewrite the tables and charts of docs/performance.md, and the README's headline, from benchmarks/results."""

    root: str | None = None
    """The checkout to read and rewrite. By default this one."""


def run(settings: Settings) -> None:
    from benchmarks.report import publish

    print(*publish(Path(settings.root or ROOT)), sep="\n")
