"""A result as Markdown. Every ratio is worked out here, and only between rows of one result."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.floors import floor_seconds
from benchmarks.parts import Row
from benchmarks.workloads import GOALS

Result = dict[str, Any]
Cells = dict[str, str]


def table(lines: Iterable[Cells]) -> str:
    """Columns that are empty all the way down are left out."""
    lines = list(lines)
    names = [name for name in dict.fromkeys(n for line in lines for n in line) if any(x.get(name) for x in lines)]
    grid = [names, ["---"] * len(names), *([line.get(name, "").replace("|", "/") for name in names] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in grid)


def measured(result: Result, kind: str) -> list[Row]:
    return [row for row in result["rows"] if row.get("kind") == kind and "error" not in row]


def on_gpu(result: Result) -> bool:
    return not result["device"].startswith(("CPU", "null GPU"))


def fastest_steps(result: Result) -> dict[str, dict[str, Row]]:
    """By workload and system. Of a system's compile modes, the fastest stands for it."""
    best: dict[str, dict[str, Row]] = {}
    for row in measured(result, "step"):
        systems = best.setdefault(row["workload"], {})
        system = "tuned" if row["system"] == "tuned-cudnn" else row["system"]
        systems[system] = max(systems.get(system, row), row, key=lambda entry: entry["tokens_per_s"])
    return best


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1000:,.{3 if seconds < 0.01 else 1}f}"


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _ratio(top: Row | None, bottom: Row | None, key: str) -> str:
    return f"{top[key] / bottom[key]:.2f}" if top and bottom and top is not bottom else ""


def _step(row: Row, result: Result) -> Cells:
    ours = fastest_steps(result)[row["workload"]].get("fastbert")
    goal = GOALS.get(row["workload"], {}).get(row["system"]) if on_gpu(result) else None
    return {
        "Workload": row["workload"],
        "System": row["system"],
        "Compile mode": row["compile_mode"] or "",
        "Attention": row.get("attention", ""),
        "Plan": row.get("plan", ""),
        "Tokens/s": f"{row['tokens_per_s']:,.0f}",
        "fastbert's speed-up": _ratio(ours, row, "tokens_per_s"),
        "Goal on an H100": f"{goal:,}" if goal else "",
        "Step, ms": _ms(row["step_seconds"]),
        "Spread": _share(row["spread"]),
        "MFU": _share(row["utilisation"]),
        "Of matmul ceiling": _share(row["flops_per_s"] / result["ceilings"]["flops_per_s"]),
        "Peak GB": f"{row['peak_bytes'] / 1e9:.2f}",
        "Padding": _share(row["padding"] or None) if row["system"] == "eager" else "",
        "Largest error": f"{row['relative_error']:.0e}" if "relative_error" in row else "",
    }


def _ours(row: Row, result: Result, *keys: str) -> Row | None:
    same = [other for other in measured(result, row["kind"]) if all(other[key] == row[key] for key in keys)]
    return next((other for other in same if other["system"] == "fastbert"), None)


def _op(row: Row, result: Result) -> Cells:
    flops, size = (sum(column) / row["seconds"] for column in zip(*row["work"], strict=True))
    return {
        "Op": row["op"],
        "Shape": row["shape"],
        "System": row["system"],
        "Forward, ms": _ms(row.get("forward_seconds")),
        "Backward, ms": _ms(row.get("backward_seconds")),
        "All, ms": _ms(row["seconds"]),
        "fastbert's speed-up": _ratio(row, _ours(row, result, "op", "shape"), "seconds"),
        "GB/s": f"{size / 1e9:,.1f}",
        "TFLOP/s": f"{flops / 1e12:,.3g}" if flops else "",
        "Of ceiling": _share(floor_seconds(row["work"], result["ceilings"]) / row["seconds"]),
    }


def _profile(row: Row, result: Result) -> Cells:
    floor = floor_seconds(row["work"], result["ceilings"])
    times = {"ms": _ms(row["seconds"]), "Floor, ms": _ms(floor), "Gap, ms": _ms(row["seconds"] - floor)}
    return {"Workload": row["workload"], "System": row["system"], "Part": row["part"]} | times


def _kernel(row: Row, result: Result) -> Cells:
    return {"Workload": row["workload"], "Kernel": f"`{row['kernel']}`", "Part": row["part"], "ms": _ms(row["seconds"])}


def _host(row: Row, result: Result) -> Cells:
    return {
        "Job": row["workload"],
        "Case": row["case"],
        "Host ms": f"{row['seconds'] * 1000:.2f}",
        "Share": f"{row['share']:.2f} of {row['rival']}" if "share" in row else "",
        "Goal": f"{row['goal']:.2f}" if row.get("goal") else "",
        "Launches": str(row["launches"]),
        "Waits": str(row["waits"]),
    }


def _traffic(row: Row, result: Result) -> Cells:
    cells = {"Workload": row["workload"], "System": row["system"], "Part": row.get("part", "")}
    if "moved_bytes" not in row:
        return cells
    counts = {"Launches": str(row["launches"]), "Moved, GB": f"{row['moved_bytes'] / 1e9:.1f}"}
    return cells | counts | {"Modelled ms": f"{row['modelled_seconds'] * 1000:.1f}"}


def _memory(row: Row, result: Result) -> Cells:
    peaks = {(other["workload"], other["system"]): other["peak_bytes"] for other in measured(result, "memory")}
    eager = peaks.get((row["workload"], "eager")) if row["system"] != "eager" else None
    card = {"Card, GiB": f"{row['card_gib']:g}" if row.get("card_gib") else "", "Plan": row.get("plan", "")}
    peak = {"Peak GB": f"{row['peak_bytes'] / 1e9:.2f}", "Of eager's": _share(eager and row["peak_bytes"] / eager)}
    return {"Workload": row["workload"], "System": row["system"]} | card | peak | _traffic(row, result)


def _plain(row: Row, result: Result) -> Cells:
    def show(value: object) -> str:
        return f"{value:,.{0 if value >= 100 else 2}f}" if isinstance(value, float) else str(value)

    def title(key: str) -> str:
        return key.replace("_per_", "/").replace("_", " ").capitalize().replace("Mb", "MB").replace("cpu", "CPU")

    return {title(key): show(value) for key, value in row.items() if key != "kind"}


SECTIONS: dict[str, tuple[str, Callable[[Row, Result], Cells]]] = {
    "tests": ("Tests", _plain),
    "pretrain": ("Pre-training under the launcher", _plain),
    "step": ("Whole step", _step),
    "op": ("Ops", _op),
    "profile": ("One step by part", _profile),
    "kernel": ("One step by kernel", _kernel),
    "host": ("Host time of a step, by process CPU time", _host),
    "memory": ("Peak memory and bytes moved in a step (counted; the time is a model of an H100)", _memory),
    "traffic": ("Bytes moved by part (counted; the time is a model of an H100)", _traffic),
    "registers": ("Each kernel on a multiprocessor (compiled, not run)", _plain),
    "rehearsed": ("Run on the null GPU, and so not timed", _plain),
    "data": ("Data", _plain),
}


def _failures(rows: Sequence[Row]) -> list[Cells]:
    """A rival that is absent takes one line, not one for each shape."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        system = " ".join(filter(None, [row.get("system") or row.get("case") or row["kind"], row.get("compile_mode")]))
        place = row.get("test") or row.get("workload") or row.get("op") or ""
        places.setdefault((system, row["error"]), {})[place] = None
    return [{"What": what, "Where": ", ".join(where), "Why": why} for (what, why), where in places.items()]


def describe(result: Result) -> str:
    versions = ", ".join(map(" ".join, result["versions"].items()))
    blocks = [f"{result['device']}: {result['method']}. Commit {result['commit']}; {versions}."]
    if ceilings := result.get("ceilings"):
        blocks[0] += (
            f" Measured ceilings: {ceilings['flops_per_s'] / 1e12:,.3g} TFLOP/s in a matmul,"
            f" {ceilings['bytes_per_s'] / 1e9:,.0f} GB/s in a copy."
        )
    for kind, (title, cells) in SECTIONS.items():
        if rows := measured(result, kind):
            blocks += [f"#### {title}", table(cells(row, result) for row in rows)]
    if failed := [row for row in result["rows"] if "error" in row]:
        blocks += ["#### Failed or not run", table(_failures(failed))]
    return "\n\n".join(blocks)
