"""Writes RESULTS.md's tables and charts, and the README's headline, from the result files."""

import json
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import Cells, Result, describe, fastest_steps, on_gpu, table
from benchmarks.workloads import HEADLINE, SYSTEMS
from fastbert.errors import InputError, require

NO_GPU = "**GPU speed is not yet measured.**"


def read(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
        describe(result)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a benchmark result: {error!r}") from error
    return result


def headline_lines(result: Result) -> list[Cells]:
    """From a GPU only the full-size workloads count. A rival's column names the compile mode that it ran in."""
    lines = []
    for workload, rows in fastest_steps(result).items():
        if "fastbert" in rows and len(rows.keys() & SYSTEMS) > 1 and (workload in HEADLINE or not on_gpu(result)):
            rate = rows["fastbert"]["tokens_per_s"]
            line = {"Device": result["device"], "Workload": f"`{workload}`", "fastbert, tokens/s": f"{rate:,.0f}"}
            for rival in filter(rows.__contains__, SYSTEMS[1:]):
                mode = f" ({rows[rival]['compile_mode']} mode)" if rows[rival]["compile_mode"] else ""
                line[f"Against `{rival}`"] = f"{rate / rows[rival]['tokens_per_s']:.2f}x{mode}"
            lines.append(line)
    return lines


def headline(results: list[Result]) -> str:
    details = "[Results](benchmarks/RESULTS.md) has every figure, and [Benchmarks](benchmarks/README.md) the method."
    if lines := [line for result in results if on_gpu(result) for line in headline_lines(result)]:
        return f"In bf16, a whole training step with the optimizer, or inference:\n\n{table(lines)}\n\n{details}"
    for result in results:
        if lines := headline_lines(result):
            return f"{NO_GPU} A whole training step on a CPU ({result['method']}):\n\n{table(lines)}\n\n{details}"
    return NO_GPU


def draw(result: Result, path: Path) -> None:
    """A panel for each workload, since their rates differ too much for one axis."""
    steps = fastest_steps(result)
    figure = Figure(figsize=(7, 0.6 + 0.36 * sum(len(rows) + 1 for rows in steps.values())), layout="constrained")
    panels = figure.subplots(len(steps), squeeze=False, height_ratios=[len(rows) for rows in steps.values()])
    for (panel,), (workload, rows) in zip(panels, steps.items(), strict=True):
        colours = ["tab:blue" if name.startswith("fastbert") else "darkgray" for name in rows]
        bars = panel.barh(list(rows), [row["tokens_per_s"] for row in rows.values()], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(workload, loc="left")
        panel.set(xticks=[], xmargin=0.15, frame_on=False)
        panel.invert_yaxis()
    figure.suptitle(f"Tokens/s on {result['device']}")
    save_chart(figure, path)


def save_chart(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # With no date and a fixed salt, the same result gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": "fastbert", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def rewritten(path: Path, marker: str, block: str) -> str:
    opening, closing = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    pattern, text = f"{opening}.*?{closing}", path.read_text(encoding="utf-8")
    text, found = re.subn(pattern, lambda _: f"{opening}\n{block}\n{closing}", text, flags=re.DOTALL)
    require(found, f"{path} has no place for figures: add the lines {opening} and {closing}")
    return text


def publish(root: Path) -> list[Path]:
    """Returns the files that it wrote."""
    folder, page, readme = root / "benchmarks" / "results", root / "benchmarks" / "RESULTS.md", root / "README.md"
    results = {path.stem: read(path) for path in sorted(folder.glob("*.json"))}
    require(results, f"{folder} holds no result")
    results = dict(sorted(results.items(), key=lambda entry: not on_gpu(entry[1])))
    charts = {name: page.parent / "charts" / f"{name}.svg" for name in results if fastest_steps(results[name])}
    blocks = [] if any(map(on_gpu, results.values())) else [NO_GPU]
    for name, result in results.items():
        blocks += [f"### [{name}](results/{name}.json)", describe(result)]
        blocks += [f"![Tokens/s by system](charts/{name}.svg)"] if name in charts else []
    texts = {page: rewritten(page, "results", "\n\n".join(blocks))}
    texts[readme] = rewritten(readme, "headline", headline(list(results.values())))
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    for name, path in charts.items():
        draw(results[name], path)
    return [*texts, *charts.values()]
