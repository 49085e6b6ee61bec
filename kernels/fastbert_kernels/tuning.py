"""Each op's candidates, and which of them runs: the pinned one, else the one measured on this card, else the first.

Only `fastbert tune` measures. This module reads what it kept.
"""

import hashlib
import json
import os
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastbert_kernels.backend import choice
from fastbert_kernels.language import release, triton

CACHE_FORMAT = 1


class Card(NamedTuple):
    name: str
    capability: int
    multiprocessors: int


NO_CARD = Card("no card", 90, 132)
"""In Triton's interpreter and on meta tensors, the candidates are an H100's."""


class Problem(NamedTuple):
    """All that decides which candidate of an op is fastest on a card."""

    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    """For GELU the matmul's depth and width. For attention the head size, and whether a sequence exceeds 128."""
    scale: int
    """The bit length of the work to share out: of the tokens for GELU, and of sequences times heads for attention."""


class Tile(NamedTuple):
    """Rows and columns are queries and keys for attention. `registers` caps a thread's, so that more blocks fit."""

    rows: int
    columns: int
    warps: int
    stages: int = 1
    registers: int | None = None

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} w{self.warps} s{self.stages}" + f" r{self.registers}" * bool(self.registers)

    def options(self, rows: str, columns: str) -> dict[str, Any]:
        """A launch's options, under the kernel's names for the two sizes."""
        options = {rows: self.rows, columns: self.columns, "num_warps": self.warps, "num_stages": self.stages}
        return options | ({"maxnreg": self.registers} if self.registers and not torch.version.hip else {})


class Cublas(NamedTuple):
    """cuBLAS, and GELU as a pass of its own."""

    tile: Tile

    def __str__(self) -> str:
        return f"cublas, pass {self.tile}"


class Fused(NamedTuple):
    """A persistent Triton matmul that ends in GELU. It takes `step` of the depth at a time."""

    tile: Tile
    step: int
    blocks: int
    """Programs for each multiprocessor."""
    descriptors: bool = False

    def __str__(self) -> str:
        return f"triton {self.tile} k{self.step} b{self.blocks}" + " descriptors" * self.descriptors


class Backward(NamedTuple):
    """Attention's backward: a program for each sequence and head, which takes all its keys a block at a time.

    Given `queries` and `keys`, sequences of more than one block go to two other kernels with those tiles instead.
    With no `whole` all sequences do: wide heads and fp32 leave that kernel too few registers on most cards.
    """

    whole: Tile | None
    queries: Tile | None = None
    keys: Tile | None = None

    def __str__(self) -> str:
        rest = f"queries {self.queries}, keys {self.keys}" if self.keys else "one pass"
        return f"{self.whole}, {rest}" if self.whole else rest


Candidate = Tile | Cublas | Fused | Backward
Offer = tuple[Candidate, Container[int]]

# Each candidate stands with the compute capabilities that it is offered on, chosen for its registers.
# Those for ANY card fit the 99 KB of shared memory of consumer cards. A card's first is its default.
# A cap of 255 is no cap: left to itself, ptxas may spill to stay within 128 registers.
ANY = range(1000)
BUT_HOPPER = frozenset(ANY) - {90}
# Triton 3.9 needs a few more registers for attention's forward than these caps leave.
CAPS_FIT = release(triton) < (3, 9)
GELU: dict[int, list[Offer]] = {
    # By bytes an element.
    2: [
        (Cublas(Tile(8, 256, 4)), ANY),
        (Cublas(Tile(4, 1024, 8)), ANY),
        (Fused(Tile(128, 128, 8, 3, 128), 64, 2, descriptors=True), (90, 100)),
        (Fused(Tile(128, 128, 4, 3, 255), 64, 2, descriptors=True), (90, 100)),
        (Fused(Tile(64, 128, 4, 4, 168), 32, 3, descriptors=True), (90, 100)),
        (Fused(Tile(128, 128, 8, 3, 255), 64, 1), ANY),
    ],
    4: [(Cublas(Tile(8, 256, 4)), ANY), (Fused(Tile(64, 64, 8, 2, 128), 16, 2), ANY)],
}
# By bytes an element and padded head size. No forward tile has fewer queries than a backward tile.
ATTENTION_FORWARD: dict[tuple[int, int], list[Offer]] = {
    (2, 64): [
        *[(Tile(64, 64, 4, 2, 128), (90,)), (Tile(128, 64, 8, 3, 128), (90,))] * CAPS_FIT,
        (Tile(64, 64, 4, 3), ANY),
        (Tile(128, 64, 4, 2, 255), (80, 89)),
    ],
    (2, 128): [(Tile(64, 64, 4, 2), (80, 89, 90, 100)), (Tile(64, 32, 4, 2), ANY)],
    (4, 64): [(Tile(32, 32, 2, 1, 255), (80, 89, 90)), (Tile(32, 32, 4, 2, 255), ANY)],
    (4, 128): [(Tile(16, 32, 8, 1, 255), ANY)],
}
ATTENTION_BACKWARD: dict[tuple[int, int], list[Offer]] = {
    (2, 64): [
        (Backward(Tile(32, 128, 8, 3), Tile(64, 64, 4, 3, 168), Tile(64, 64, 4, 3)), (90,)),
        (Backward(Tile(32, 128, 8, 3), Tile(64, 32, 4, 3, 128), Tile(64, 64, 4, 3)), (90,)),
        (Backward(Tile(16, 128, 8, 3, 255), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)), (80, 90, 100)),
        # ptxas serializes the wgmma of this tile of keys.
        (Backward(Tile(16, 128, 8, 3, 255), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3)), BUT_HOPPER),
        (Backward(Tile(32, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)), (80, 90)),
        (Backward(Tile(32, 128, 8, 3, 255)), (90,)),
    ],
    (2, 128): [
        (Backward(Tile(32, 64, 8, 2), Tile(64, 32, 4, 2), Tile(16, 64, 4, 2, 255)), (90,)),
        (Backward(None, Tile(64, 32, 4, 2), Tile(16, 64, 4, 2, 255)), ANY),
    ],
    (4, 64): [(Backward(None, Tile(32, 32, 4, 1, 255), Tile(16, 32, 4, 1, 255)), ANY)],
    (4, 128): [(Backward(None, Tile(16, 32, 8, 2, 255), Tile(16, 32, 8, 1, 255)), ANY)],
}

_pinned: Mapping[str, str] | None = None
_substitutes: dict[tuple[Any, ...], str] = {}
_caches: list[Any] = []
_remembered: dict[Card, dict[str, Any]] = {}


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return NO_CARD
    found = torch.cuda.get_device_properties(device)
    return Card(found.name, 0 if torch.version.hip else found.major * 10 + found.minor, found.multi_processor_count)


def matmul_order() -> str:
    return choice("FASTBERT_MATMUL", "auto", "cublas", "triton")


def offered(problem: Problem, device: torch.device) -> dict[str, Any]:
    """The candidates by name, the default first."""
    size, capability = problem.dtype.itemsize, card(device).capability
    table: list[Offer]
    if problem.op.startswith("gelu"):
        # A descriptor's rows start on multiples of 16 bytes.
        aligned = not any(length * size % 16 for length in problem.shape)
        kinds = {"auto": (Cublas, Fused), "cublas": (Cublas,), "triton": (Fused,)}[matmul_order()]
        table = [
            (candidate, cards)
            for candidate, cards in GELU[size]
            if isinstance(candidate, kinds) and (aligned or not getattr(candidate, "descriptors", False))
        ]
    else:
        tables = ATTENTION_FORWARD if problem.op == "attention forward" else ATTENTION_BACKWARD
        table = tables[size, 64 if problem.shape[0] <= 64 else 128]
    return {str(candidate): candidate for candidate, cards in table if capability in cards}


def per_choice(function: Callable[..., Any]) -> Any:
    """Caches what follows from the choices until they change. Launchers work out their grids and options so."""
    cached = lru_cache(maxsize=256)(function)
    _caches.append(cached)
    return cached


def _choices_changed() -> None:
    for cached in _caches:
        cached.cache_clear()


def chosen(op: str, dtype: torch.dtype, shape: tuple[int, ...], work: Any, device: torch.device) -> Any:
    # A symbolic size is not looked at, since torch.compile would then compile again whenever it changed.
    scale = work.bit_length() if isinstance(work, int) else 0
    return _chosen(Problem(op, dtype, shape, scale), device, matmul_order())


@per_choice
def _chosen(problem: Problem, device: torch.device, order: str) -> Any:
    return offered(problem, device)[name_in_force(problem, device)]


def name_in_force(problem: Problem, device: torch.device) -> str:
    candidates = offered(problem, device)
    name = unpinned_choice(problem, device) if _pinned is None else _pinned.get(problem.op, "")
    name = name if name in candidates else next(iter(candidates))
    other = _substitutes.get((card(device), *problem[:3], name))
    return other if other in candidates else name


def substitute(problem: Problem, device: torch.device, failed: str, passed: str) -> None:
    """From now on in this process, whether `failed` is pinned, measured or the default."""
    _substitutes[card(device), *problem[:3], failed] = passed
    _choices_changed()


def unpinned_choice(problem: Problem, device: torch.device) -> str:
    return measured(problem, device) or next(iter(offered(problem, device)))


@contextmanager
def pinned(choices: Mapping[str, str]) -> Iterator[None]:
    """Run these candidates, by op and name, in every thread and whatever the cache says.

    An op that is left out, or whose candidate this card does not offer, takes its default.
    """
    global _pinned
    before, _pinned = _pinned, dict(choices)
    _choices_changed()
    try:
        yield
    finally:
        _pinned = before
        _choices_changed()


def cache_key(problem: Problem) -> str:
    order = matmul_order() if problem.op.startswith("gelu") else "auto"
    return f"{problem.op} {problem.dtype} {list(problem.shape)} 2^{problem.scale} {order}"


def measured(problem: Problem, device: torch.device) -> str | None:
    """The winner at this scale, or else at the next one up or down."""
    for step in (0, 1, -1):
        name = remembered(device).get(cache_key(problem._replace(scale=problem.scale + step)))
        if isinstance(name, str) and name in offered(problem, device):
            return name
    return None


def cache_path(device: torch.device) -> Path:
    """A file for each card, and each version of torch, Triton and these kernels."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.path.expanduser(os.environ.get("FASTBERT_CACHE") or f"{home}/fastbert")
    versions = (CACHE_FORMAT, card(device), torch.__version__, getattr(triton, "__version__", None), _source_digest())
    name = "".join(letter if letter.isalnum() else "-" for letter in card(device).name)
    return Path(folder, f"{name}-{hashlib.sha256(repr(versions).encode()).hexdigest()[:16]}.json")


@cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()


def read_cache(device: torch.device) -> dict[str, Any]:
    """A file that is missing or damaged holds nothing: what it held can be measured again."""
    try:
        entries = json.loads(cache_path(device).read_bytes())
    except (OSError, ValueError):
        return {}
    return entries if isinstance(entries, dict) else {}


def remembered(device: torch.device) -> dict[str, Any]:
    """What this process knows of the card. The file is read once, so another process cannot change a run."""
    if card(device) not in _remembered:
        _remembered[card(device)] = read_cache(device)
    return _remembered[card(device)]


def remember(device: torch.device, entries: Mapping[str, Any]) -> None:
    remembered(device).update(entries)
    _choices_changed()
