"""Workloads and systems by name, and the goals. Light to import, so that a mistyped one is refused at once."""

import re
from dataclasses import dataclass
from typing import Literal

from fastbert.errors import InputError, require

TOKEN_SLOTS = 32_768
EMBEDDED_TEXTS = 1024
RAGGED = (16, 512)
SENTENCE = (16, 48)
# Token counts of MRPC's 3,668 training pairs under bert-base-uncased.
MRPC = (19, 103)
MRPC_MEAN, MRPC_DEVIATION = 53, 13

# On one H100: fastbert's tokens/s, and its speed-up over each rival.
GOALS: dict[str, dict[str, float]] = {
    "base-128": {"fastbert": 1_050_000, "eager": 3.0, "compiled": 2.0, "tuned": 1.5},
    "base-512": {"fastbert": 930_000, "eager": 2.9, "compiled": 1.9, "tuned": 1.5},
    "large-512": {"fastbert": 285_000, "eager": 2.2, "compiled": 1.6, "tuned": 1.5},
    "base-ragged": {"eager": 5.0, "compiled": 3.5, "tuned": 1.5},
    "finetune-32": {"eager": 5.0, "compiled": 2.0, "tuned": 1.5},
    "dropin-ragged": {"eager": 3.0, "compiled": 2.0},
    "embed-ragged": {"eager": 2.0, "compiled": 1.5},
    "infer-1": {"eager": 3.0, "compiled": 1.0},
}
HEADLINE = tuple(GOALS)
SWEEP = (*(f"base-128-b{n}" for n in (8, 32, 64, 128, 512)), *(f"base-{n}" for n in (64, 256, 1024, 2048)))
GROUPS = {"all": HEADLINE, "sweep": SWEEP}

SYSTEMS = ("fastbert", "eager", "compiled", "padding-free", "tuned")
VARIANTS = ("fastbert-no-graphs", "fastbert-zero-2", "fastbert-triton-matmul", "tuned-cudnn")

# What `host` times, and for each way of running it the most that it should take of stock transformers' host time.
HOST_JOBS = {
    "pretrain": "narrow-128-b2",
    "pretrain-ragged": "narrow-ragged-b2",
    "finetune": "finetune-4-narrow",
    "infer": "infer-4-narrow",
    "infer-1": "infer-1-narrow",
}
HOST_CASES = {"engine": 1 / 2, "engine-graphs": 1 / 10, "deepspeed": None, "deepspeed-graphs": None, "dropin": 4 / 5}

# `narrow` has BERT-base's layers, and so its launches, with next to no arithmetic.
_SIZE = "narrow|tiny|mini|small|medium|base|large"
_BATCH = r"(?:-b(?P<sequences>[1-9]\d*))?"
_NAMES = {
    "pretrain": (rf"(?P<size>{_SIZE})-(?:ragged|(?P<length>\d+)){_BATCH}", RAGGED),
    "dropin": (rf"dropin-ragged(?:-(?P<size>{_SIZE}))?{_BATCH}", RAGGED),
    "finetune": (rf"finetune-(?P<sequences>[1-9]\d*)(?:-(?P<size>{_SIZE}))?", MRPC),
    "embed": (rf"embed-ragged(?:-(?P<size>{_SIZE}))?{_BATCH}", RAGGED),
    "infer": (rf"infer-(?P<sequences>[1-9]\d*)(?:-(?P<size>{_SIZE}))?", SENTENCE),
}


@dataclass(frozen=True)
class Workload:
    name: str
    job: Literal["pretrain", "dropin", "finetune", "embed", "infer"]
    size: str
    sequences: int
    shortest: int
    longest: int

    @property
    def ragged(self) -> bool:
        return self.shortest < self.longest

    @property
    def mean_length(self) -> float:
        return MRPC_MEAN if self.job == "finetune" else (self.shortest + self.longest) / 2

    @property
    def trains(self) -> bool:
        return self.job not in ("embed", "infer")

    def suits(self, system: str) -> bool:
        """Only the engine has variants, only ragged rows have padding, and `tuned` is a way to train."""
        match system:
            case "fastbert-no-graphs":
                return self.job not in ("dropin", "infer")
            case "fastbert-zero-2":
                return self.job in ("pretrain", "finetune")
            case "padding-free":
                return self.ragged and self.job != "infer"
        return self.trains or not system.startswith("tuned")

    @classmethod
    def named(cls, name: str) -> "Workload":
        for job, (pattern, lengths) in _NAMES.items():
            if match := re.fullmatch(pattern, name):
                given = match.groupdict()
                shortest, longest = (int(given["length"]),) * 2 if given.get("length") else lengths
                require(8 <= longest <= TOKEN_SLOTS, f"workload {name}: a length is from 8 to {TOKEN_SLOTS:,}")
                sequences = int(given["sequences"] or (EMBEDDED_TEXTS if job == "embed" else TOKEN_SLOTS // longest))
                return cls(name, job, given["size"] or "base", sequences, shortest, longest)  # type: ignore[arg-type]
        raise InputError(f"unknown workload {name!r}: try {', '.join(HEADLINE)}, or a smaller one like tiny-128-b4")


def expand(names: list[str]) -> list[str]:
    """Checked names, with groups spelled out."""
    return [Workload.named(member).name for name in names for member in GROUPS.get(name, [name])]
