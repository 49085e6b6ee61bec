#!/usr/bin/env python
"""Runs a command, and all its children, on a CUDA device that is only host memory. See README.md."""

import argparse
import os
import signal
import sys
from typing import NamedTuple

import build


class Card(NamedTuple):
    capability: int
    memory_gib: float
    processors: int
    threads: int
    """The most on one processor."""
    shared_kib: int
    """The most for one block."""


CARDS = {
    "h100": Card(90, 79.1, 132, 2048, 227),
    "a100": Card(80, 79.1, 108, 2048, 163),
    "t4": Card(75, 14.5, 40, 1024, 64),
    "4090": Card(89, 23.5, 128, 1536, 99),
    "5090": Card(120, 31.3, 170, 1536, 99),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--card", choices=CARDS, default="h100", help="whose limits to take (default: h100)")
    parser.add_argument("--count", type=int, default=1, metavar="N", help="how many devices (default: 1)")
    parser.add_argument("--memory", type=float, metavar="GB", help="GiB on each device (default: the card's)")
    results = parser.add_mutually_exclusive_group()
    results.add_argument("--values", action="store_true", help="compute every result on the CPU")
    results.add_argument("--zeros", action="store_true", help="read zeros, not rubbish, from the device (one rank)")
    parser.add_argument("--races", action="store_true", help="stop at a race between streams")
    parser.add_argument("--no-compile", action="store_true", help="save the time of compiling Triton's kernels")
    values = parser.add_argument_group("Triton's kernels under --values")
    values.add_argument("--seed", type=int, default=1, help="shuffles blocks and warps; 0 keeps their order")
    values.add_argument("--rough", action="store_true", help="err as approximate instructions and tensor cores may")
    values.add_argument("--counts", type=os.path.abspath, metavar="FILE", help="append each kernel's counts as JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="[--] COMMAND...")
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("give a command to run")
    if options.values and options.no_compile:
        parser.error("--values executes the compiled kernels: drop --no-compile")
    if not 1 <= options.count <= 16:
        parser.error("--count must be from 1 to 16")
    if options.memory is not None and not 0 < options.memory <= 4096:
        parser.error("--memory must be above 0 and at most 4096")
    return options


def environment(options: argparse.Namespace) -> dict[str, str]:
    card, folder = CARDS[options.card], build.device()
    settings = {
        "NULLGPU_CAPABILITY": card.capability,
        "NULLGPU_MEMORY_MIB": round((options.memory or card.memory_gib) * 1024),
        "NULLGPU_PROCESSORS": card.processors,
        "NULLGPU_THREADS": card.threads,
        "NULLGPU_SHARED_KIB": card.shared_kib,
        "NULLGPU_COUNT": options.count,
        "NULLGPU_VALUES": int(options.values),
        "NULLGPU_ZEROS": int(options.zeros),
        "NULLGPU_RACES": int(options.races),
        "NULLGPU_COMPILE": int(not options.no_compile),
        "TRITON_LIBCUDA_PATH": folder,
    }
    if options.values:
        settings |= {"NULLGPU_EXECUTOR": build.executor(), "NULLGPU_COUNTS": options.counts or ""}
        settings |= {"NULLGPU_SEED": options.seed, "NULLGPU_ROUGH": int(options.rough)}
        # Inductor's kernels are launched in ways of its own, and would have no values.
        settings["TORCHDYNAMO_DISABLE"] = 1
    for variable, first in ("LD_PRELOAD", folder / "libcuda.so.1"), ("PYTHONPATH", build.HERE / "python"):
        settings[variable] = f"{first}:{os.environ[variable]}" if os.environ.get(variable) else first
    # Either of these would quietly take the command off the device.
    dropped = ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET")
    return {name: str(value) for name, value in (os.environ | settings).items() if name not in dropped}


def main() -> None:
    options = parse()
    # Python ignores this signal, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(options.command[0], options.command, environment(options))
    except build.BuildError as error:
        sys.exit(f"null GPU: {error}")
    except OSError as error:
        sys.exit(f"null GPU: cannot run {options.command[0]}: {error}")


if __name__ == "__main__":
    main()
