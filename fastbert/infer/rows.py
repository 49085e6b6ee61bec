"""Runs a model over a user's rows a part at a time, so that memory does not grow with the data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from fastbert.data.examples import Examples
from fastbert.errors import InputError
from fastbert.infer.runner import Runner
from fastbert.iterators import ahead, chunks
from fastbert.progress import Bar
from fastbert.tables.labelled.source import TaskSource
from fastbert.tasks.task import Objective, Task
from fastbert.train.flat import FlatLayer

PART_ROWS = 2048
PART_CHARACTERS = 4_000_000


def by_length(lengths: np.ndarray, tokens: int) -> list[np.ndarray]:
    """All the numbers, in passes of about `tokens`. On a CPU, neighbours of equal length attend as one batch."""
    order = np.argsort(lengths, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // tokens)) + 1)


def run_parts(
    runner: Runner, objective: Objective, source: TaskSource, part_rows: int | None = None
) -> Iterator[tuple[Examples, Tensor]]:
    """Each part's examples, with their outputs in order. The next part is tokenized meanwhile."""
    parts = chunks(objective.read(source), lambda r: sum(map(len, r.content)), PART_CHARACTERS, part_rows or PART_ROWS)
    done = 0
    with Bar(unit=" rows", leave=False, delay=2) as bar:
        for task in ahead(lambda records: Task(objective, records, source), parts):
            passes = by_length(task.examples.lengths, runner.pass_tokens)
            found = [runner(objective.outputs, task.batch(numbers)) for numbers in passes]
            outputs = task.in_order([(numbers, rows.cpu()) for numbers, rows in zip(passes, found, strict=True)])
            if not outputs.isfinite().all():
                raise not_finite(runner.model)
            yield task.examples, outputs
            bar.update(len(task.examples.records))
            done += len(task.examples.records)
    source.require_examples(done)
    source.report()


def not_finite(model: Any) -> InputError:
    """Names the cause of outputs that are NaN or infinite."""
    weights = list(model.named_parameters())
    broken = next((name for name, weight in weights if not weight.isfinite().all()), None)
    if broken and isinstance(layer := model.get_submodule(owner := broken.rpartition(".")[0]), FlatLayer):
        broken = next(f"{owner}.{slot.name}" for slot in layer.slots if not slot.view(layer.flat).isfinite().all())
    cause = f"its weight {broken} is not finite" if broken else "its weights are too large"
    advice = "its training has diverged; use an earlier checkpoint, or train again with a lower --lr"
    if str(weights[0][1].dtype) == "torch.float16":
        cause, advice = f"{cause} in fp16", f"try --precision fp32. If that fails too, {advice}"
    return InputError(f"--model {model.name_or_path} gives values that are not finite, as {cause}: {advice}")
