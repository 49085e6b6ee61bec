"""A shard is a run of files that one rank tokenizes. Shards do not depend on the number of ranks."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

SHARD_BYTES = 1 << 20


@dataclass
class Shard:
    files: list[Path]
    receipt: Path
    """Holds the number of parts, once the files have been read to their end."""

    def part(self, number: int) -> Path:
        return self.receipt.with_suffix(f".{number}.npz")

    def parts(self) -> list[Path]:
        return [self.part(number) for number in range(int(self.receipt.read_text()))]

    def is_tokenized(self) -> bool:
        return self.receipt.exists() and all(part.exists() for part in self.parts())

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def group_files(files: Sequence[Path]) -> Iterator[list[Path]]:
    group: list[Path] = []
    size = 0
    for file in files:
        group.append(file)
        size += file.stat().st_size
        if size >= SHARD_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def cores_a_rank(shard_count: int) -> int:
    """This machine's cores, divided among its ranks that have work."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_ranks = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return -(-cores // min(local_ranks, shard_count))
