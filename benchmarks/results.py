"""Runs parts into a result file, which is written again as each one finishes."""

import json
import logging
import math
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.parts import ROOT, Part, Process, Row
from benchmarks.tables import describe
from fastbert.errors import require

log = logging.getLogger(__name__)
NOT_STARTED = "not started: the run's time was spent"
MACHINE = Part("benchmarks.timing:machine", {"kind": "machine"})


@dataclass(kw_only=True)
class ResultSettings:
    output: str = "runs/benchmark.json"
    """The result file. `report` publishes those in benchmarks/results."""
    commit: str | None = None
    """The commit to record, for a copy of the tree that has no git."""
    isolate: bool = True
    """Give each part its own process. Without that there are no time limits, and a CPU's peak memory only grows."""

    def __post_init__(self) -> None:
        require(self.output.endswith(".json"), f"--output must be a .json file, not {self.output}")


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def current_commit() -> str:
    """It ends in -dirty if a tracked file has changed."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def isolated(parts: Sequence[Part], seconds: float, part_seconds: float, overlap: bool) -> Iterator[list[Row]]:
    """With `overlap`, a part does its imports while the one before it runs."""
    deadline, upcoming = time.monotonic() + seconds, None
    try:
        for part, following in zip(parts, [*parts[1:], None], strict=True):
            if (limit := min(part_seconds, deadline - time.monotonic())) <= 0:
                yield [part.labels | {"error": NOT_STARTED}]
                continue
            process = upcoming or Process(part)
            upcoming = Process(following) if overlap and following else None
            yield process.finish(limit if limit < math.inf else None)
    finally:
        if upcoming:
            upcoming.stop()


def _without_speed(row: Row) -> Row:
    """Of a part that times the null GPU, all that is kept is that it ran."""
    if "error" in row or row["kind"] in ("tests", "host", "memory", "traffic", "registers", "data"):
        return row
    return {"kind": "rehearsed"} | {
        key: row[key] for key in ("workload", "op", "system", "part", "model") if key in row
    }


def record(
    parts: Sequence[Part], settings: ResultSettings, seconds: float = math.inf, part_seconds: float = math.inf
) -> None:
    """Prints the tables, and fails if anything did that is not a rival."""
    null_gpu: list[str] | None = [] if all(part.null_gpu is not None for part in parts) else None
    path, parts = Path(settings.output), [replace(MACHINE, null_gpu=null_gpu), *parts]
    path.parent.mkdir(parents=True, exist_ok=True)
    result: dict[str, Any] = {"commit": settings.commit or current_commit(), "rows": []}
    in_process = (list(part.rows()) if part.null_gpu is None else Process(part).finish(None) for part in parts)
    outcomes = isolated(parts, seconds, part_seconds, overlap=has_gpu()) if settings.isolate else in_process
    for number, part in enumerate(parts, start=1):
        log.info("[%d/%d] %s", number, len(parts), part.name)
        start, rows = time.monotonic(), next(outcomes)
        if number == 1:
            require("error" not in rows[-1], f"the device cannot be measured: {rows[-1].get('error')}")
            result = {key: value for key, value in rows[0].items() if key != "kind"} | result
        else:
            result["rows"] += rows if "ceilings" in result else list(map(_without_speed, rows))
        result.setdefault("part_seconds", {})[part.name] = round(time.monotonic() - start, 1)
        draft = path.with_suffix(".partial")
        draft.write_text(json.dumps(result, indent=1) + "\n")
        draft.replace(path)
    print(describe(result))
    log.info("wrote %s", path)
    ours = [row for row in result["rows"] if row.get("system", "fastbert").startswith("fastbert")]
    failed = [row for row in ours if row.get("error", NOT_STARTED) != NOT_STARTED]
    require(not failed, f"{len(failed)} of fastbert's own rows failed: see the last table")
