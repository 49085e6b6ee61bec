"""Counters of the null GPU, for a program under run.py.

with nullgpu.counting() as counts:
    engine.step(batches, lr)
assert counts.host_waits == 0
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nullgpu.library import counter


@dataclass
class Counts:
    launches: int = 0
    """Kernels, matmuls, copies, fills and collectives that the host queued. A graph's replay is one."""
    host_waits: int = 0
    """Times that the host would have stood still until the device caught up."""


@contextmanager
def counting() -> Iterator[Counts]:
    """Counts what all threads do in the block. The figures are filled in when it ends."""
    counts, launches, host_waits = Counts(), counter("launches"), counter("host_waits")
    try:
        yield counts
    finally:
        counts.launches = counter("launches") - launches
        counts.host_waits = counter("host_waits") - host_waits


def devices_used() -> list[int]:
    """Where this process has a context. Each costs real memory, so a rank should have one."""
    contexts = counter("contexts")
    return [device for device in range(contexts.bit_length()) if contexts >> device & 1]
