"""Times each op beside its rivals. A rival that is absent, fails or gives another answer gets a row that says so."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.batches import shape_of
from benchmarks.floors import Shape
from benchmarks.ops import optimizers, problems
from benchmarks.parts import Row, reason
from benchmarks.systems.base import compiled
from benchmarks.systems.ours import choices_of
from benchmarks.timing import DTYPE, ON_GPU, phase_seconds
from benchmarks.workloads import Workload
from fastbert.device.comparisons import relative_error
from fastbert.errors import require

RATE = 0.1
TOLERANCE = 0.03 if ON_GPU else 1e-4
ANYWHERE = ("fastbert", "eager", "compiled")
Timers = dict[str, Callable[[], Row]]


def _shape(workload: str, **changes: int) -> Shape:
    return replace(shape_of(Workload.named(workload), DTYPE.itemsize), **changes)  # type: ignore[arg-type]


def shapes_for(op: str, kind: str) -> dict[str, Shape]:
    """Only attention cares how the tokens are cut into sequences."""
    if kind == "awkward":
        odd = _shape("base-ragged-b37", width=1000, heads=10, vocabulary=119_547)
        lengths = {"base-4001-b3": _shape("base-4001-b3"), "base-9-b2003": _shape("base-9-b2003")}
        return {"37 ragged, width 1000, vocabulary 119547": odd} | (lengths if op == "attention" else {})
    names = {"base": ["base-128", "base-512", "base-ragged"], "large": ["large-512"], "small": ["tiny-ragged-b2"]}[kind]
    return {name: _shape(name) for name in (names if op == "attention" else names[:1])}


def _time_op(problem: problems.Problem, function: Callable[..., Tensor]) -> Row:
    with torch.compiler.set_stance("force_eager"):
        error = relative_error(*(problem.unpad(f(0.0).detach()) for f in (function, problem.systems["eager"])))
    require(error <= TOLERANCE, f"with dropout off its output is {error:.1e} away from eager's")
    grad = torch.randn_like(function(RATE))

    def phases() -> Iterator[object]:
        yield (out := function(RATE))
        yield torch.autograd.grad(out, problem.inputs, grad, allow_unused=True)

    forward, backward = phase_seconds(phases)
    return {"forward_seconds": forward, "backward_seconds": backward, "seconds": forward + backward}


def _time_optimizer(build: Callable[..., optimizers.Step], shape: Shape, lamb: bool) -> Row:
    step = build(optimizers.new_parameters(shape), lamb)

    def phases() -> Iterator[object]:
        yield step()

    return {"seconds": phase_seconds(phases)[0]}


def timers(op: str, shape: Shape, compile_mode: str | None) -> Timers:
    """`compiled` comes before the rivals that might take the process down."""
    compiler = partial(compiled, mode=compile_mode, dynamic=False)
    if op in ("adamw", "lamb"):
        builders = {"fastbert": optimizers.ours, "eager": optimizers.eager, "apex": optimizers.apex}
        builders["compiled"] = lambda *arguments: compiler(optimizers.plain(*arguments))
        found = {name: partial(_time_optimizer, build, shape, op == "lamb") for name, build in builders.items()}
    else:
        problem = getattr(problems, op)(shape)
        functions = problem.systems | {"compiled": compiler(problem.systems["eager"])}
        found = {name: partial(_time_op, problem, function) for name, function in functions.items()}
    left_out = ([] if compile_mode else ["compiled"]) + ([] if ON_GPU else ["fastbert-triton-matmul"])
    return {name: found[name] for name in [*ANYWHERE, *found] if name not in left_out}


def rows(ops: Sequence[str], shapes: str, compile_mode: str | None) -> Iterator[Row]:
    for op in ops:
        for name, shape in shapes_for(op, shapes).items():
            torch.manual_seed(0)
            torch.compiler.reset()
            work = shape.optimizer() if op in ("adamw", "lamb") else getattr(shape, op)()
            for system, timer in timers(op, shape, compile_mode).items():
                row: Row = {"op": op, "shape": name, "system": system}
                row |= {"compile_mode": compile_mode} if system == "compiled" else {}
                try:
                    require(ON_GPU or system in ANYWHERE, "needs a GPU")
                    with choices_of(system):
                        row |= timer() | {"work": work}
                except Exception as error:
                    row["error"] = reason(error)
                yield row
