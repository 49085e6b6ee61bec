from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from benchmarks import check, commands, curves, quality
from fastbert import cli

COMMANDS: dict[str, tuple[Any, str]] = {
    "step": (commands.Step, "time a whole training step, or inference, beside transformers and PyTorch"),
    "host": (commands.Host, "time the host's share of a step beside transformers'"),
    "ops": (commands.Ops, "time each kernel beside its rivals"),
    "profile": (commands.Profile, "split one step's time by part and by kernel"),
    "memory": (commands.Memory, "count a step's peak memory and the bytes that it moves, with no GPU"),
    "registers": (commands.Registers, "list each kernel's registers and blocks a multiprocessor, with no GPU"),
    "data": (commands.Data, "time prepare and batch making"),
    "quality": (quality.Quality, "count steps and seconds to a held-out loss, for each recipe"),
    "curves": (curves.Curves, "draw held-out loss against seconds, beside transformers on the same batches"),
    "check": (check.Check, "test and measure a GPU in one run"),
    "report": (commands.Report, "turn result files into benchmarks/RESULTS.md and the README's headline"),
}


def _find(name: str) -> SimpleNamespace:
    command = COMMANDS[name][0]
    return SimpleNamespace(Settings=command, run=command.run)


def main(arguments: Sequence[str] | None = None) -> None:
    cli.main(arguments, "benchmarks", {name: summary for name, (_, summary) in COMMANDS.items()}, _find)


if __name__ == "__main__":
    main()
