"""Workloads by name. Light to import, so that a mistyped one is refused at once."""

import re
from dataclasses import dataclass
from typing import Literal

from fastbert.errors import InputError, require

TOKEN_SLOTS = 32_768
RAGGED = (16, 512)
# Token counts of MRPC's 3,668 training pairs under bert-base-uncased.
MRPC = (19, 103)
MRPC_MEAN, MRPC_DEVIATION = 53, 13

HEADLINE = ("base-128", "base-512", "large-512", "base-ragged", "finetune-32", "dropin-ragged")
SWEEP = (*(f"base-128-b{n}" for n in (8, 32, 64, 128, 512)), *(f"base-{n}" for n in (64, 256, 1024, 2048)))
GROUPS = {"all": HEADLINE, "sweep": SWEEP}

_SIZE = "tiny|mini|small|medium|base|large"
_BATCH = r"(?:-b(?P<sequences>[1-9]\d*))?"
_NAMES = {
    "pretrain": rf"(?P<size>{_SIZE})-(?:ragged|(?P<length>\d+)){_BATCH}",
    "dropin": rf"dropin-ragged(?:-(?P<size>{_SIZE}))?{_BATCH}",
    "finetune": rf"finetune-(?P<sequences>[1-9]\d*)(?:-(?P<size>{_SIZE}))?",
}


@dataclass(frozen=True)
class Workload:
    name: str
    job: Literal["pretrain", "dropin", "finetune"]
    size: str
    sequences: int
    shortest: int
    longest: int

    @property
    def ragged(self) -> bool:
        return self.shortest < self.longest

    @classmethod
    def named(cls, name: str) -> "Workload":
        for job, pattern in _NAMES.items():
            if match := re.fullmatch(pattern, name):
                given = match.groupdict()
                lengths = (int(given["length"]),) * 2 if given.get("length") else MRPC if job == "finetune" else RAGGED
                require(8 <= lengths[1] <= TOKEN_SLOTS, f"workload {name}: a length is from 8 to {TOKEN_SLOTS:,}")
                sequences = int(given["sequences"] or TOKEN_SLOTS // lengths[1])
                return cls(name, job, given["size"] or "base", sequences, *lengths)  # type: ignore[arg-type]
        raise InputError(f"unknown workload {name!r}: try {', '.join(HEADLINE)}, or a smaller one like tiny-128-b4")


def expand(names: list[str]) -> list[str]:
    """Checked names, with groups spelled out."""
    return [Workload.named(member).name for name in names for member in GROUPS.get(name, [name])]
