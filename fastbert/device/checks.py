"""Stops a job whose kernels are wrong on this GPU. `comparisons.py` has the checks; this decides when they run."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeVar

import torch
from filelock import FileLock

from fastbert.device.comparisons import Comparisons
from fastbert.device.machine import device_name
from fastbert.device.work import Work
from fastbert.errors import first_line, require
from fastbert.files import write_json
from fastbert_kernels import tuning
from fastbert_kernels.backend import backend_for, choice, dot_precision
from fastbert_kernels.varlen_attention import flash

Result = TypeVar("Result")
LOCK_WAIT_SECONDS = 300
log = logging.getLogger(__name__)
# Pinned candidates and cuBLAS's settings belong to the whole process.
_one_at_a_time = threading.RLock()


class Verdict(NamedTuple):
    passed: bool
    detail: str


def measures_itself(device: torch.device) -> bool:
    """Whether a job checks and tunes its kernels. FASTBERT_BACKEND=triton runs them as they are."""
    return backend_for(device) == "triton" and choice("FASTBERT_BACKEND", "auto", "torch", "triton") == "auto"


@contextmanager
def updating_cache(device: torch.device) -> Iterator[None]:
    """Takes in what other processes found, and writes what this one finds. Ranks wait here, so only one measures."""
    path = tuning.cache_path(device)
    with _one_at_a_time, ExitStack() as held:
        # Without the lock the worst case is measuring twice.
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=LOCK_WAIT_SECONDS))
        tuning.remember(device, tuning.read_cache(device))
        before = dict(tuning.remembered(device))
        yield
        try:
            if tuning.remembered(device) != before:
                write_json(path, tuning.remembered(device))
        except OSError as error:
            log.warning("%s. The next start will measure again, unless FASTBERT_CACHE names another folder", error)


def apart_from_the_caller(device: torch.device, function: Callable[[], Result]) -> Result:
    """In a new thread, which has none of the caller's modes: no autocast, no `no_grad`, no hooks on saved tensors."""

    def run() -> Result:
        # The caller may be autograd's own thread for this device, which is then waiting.
        with torch.autograd.set_multithreading_enabled(False):
            if device.type != "cuda":
                return function()
            with torch.cuda.device(device):
                return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@contextmanager
def _sums_in_fp32() -> Iterator[None]:
    """cuBLAS may add a split matmul's parts in 16 bits. Where it split only ours, a right kernel would fail."""
    matmul, names = (
        torch.backends.cuda.matmul,
        [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")],
    )
    before = [(getattr(matmul, name), getattr(matmul, f"{name}_split_k")) for name in names]
    try:
        for name, (_, splits) in zip(names, before, strict=True):
            setattr(matmul, name, (False, splits))
        yield
    finally:
        for name, setting in zip(names, before, strict=True):
            setattr(matmul, name, setting)


def verdict(work: Work, name: str, choices: dict[str, str]) -> Verdict:
    """Of one check with these candidates. One that raises has failed, unless the memory ran out."""
    try:
        with _one_at_a_time, _sums_in_fp32(), tuning.pinned(choices):
            errors = apart_from_the_caller(work.device, lambda: Comparisons(work).all()[name]())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return Verdict(False, first_line(error))
    # The floor covers results that PyTorch happens to round well. It also uses TF32 less than Triton does.
    floor = 5e-3 if work.dtype == torch.float32 and dot_precision(work.dtype) == "tf32" else 1e-5
    failures = [(ours, theirs) for ours, theirs in errors if not ours <= max(3 * theirs, floor)]
    worst, pytorchs = max(failures or errors)
    return Verdict(not failures, f"relative error {worst:.1e}" + (f", PyTorch's {pytorchs:.1e}" if pytorchs else ""))


def _alternatives(work: Work, op: str, choices: dict[str, str]) -> Iterator[dict[str, str]]:
    """Another backward, another forward, and then another of both."""
    problems = [problem for problem in reversed(work.problems()) if problem.op.startswith(f"{op} ")]
    others = [[{x.op: name} for name in tuning.offered(x, work.device) if name != choices[x.op]] for x in problems]
    yield from (change for changes in others for change in changes)
    if len(others) == 2:
        yield from (backward | forward for backward, forward in zip(*others, strict=False))


def verdicts(
    work: Work, judge: Callable[[Work, str, dict[str, str]], Verdict] = verdict
) -> Iterator[tuple[str, Verdict]]:
    """By check. Where a candidate fails and another passes, the other takes its place in this process."""
    problems = {problem.op: problem for problem in work.problems()}
    choices = {op: tuning.name_in_force(problem, work.device) for op, problem in problems.items()}
    for name in Comparisons(work).all():
        found = judge(work, name, choices)
        for change in () if found.passed else _alternatives(work, name, choices):
            if (other := judge(work, name, choices | change)).passed:
                for op, candidate in change.items():
                    failed = f"{op} `{choices[op]}` failed its check on {device_name(work.device)} ({found.detail})"
                    log.warning("fastbert: %s, so `%s` runs in its place", failed, candidate)
                    tuning.substitute(problems[op], work.device, choices[op], candidate)
                found, choices = other, choices | change
                break
        yield name, found


def _rounded_up(size: int, least: int) -> int:
    """`least` times a power of four, so that a job is checked at a few sizes however its batches vary."""
    return least if size <= least else _rounded_up(size, 4 * least)


@functools.cache
def _announce(device: torch.device) -> None:
    log.info("Checking the kernels on %s, once for this model and these sizes", device_name(device))


def _remembered_verdict(work: Work, name: str, choices: dict[str, str]) -> Verdict:
    """Only passes are remembered: a failure may be the machine's, such as a missing C compiler, and be mended."""
    work = work._replace(tokens=_rounded_up(work.tokens, 64), longest=_rounded_up(work.longest, 32))
    sizes = work._replace(device=None, block=[x.name for x in work.block.sublayers], sequences=0, optimizers=())  # type: ignore[arg-type]
    key = f"checked {name} {[*sizes, dot_precision(work.dtype), sorted(choices.items()), flash.chosen()]}"
    if tuning.remembered(work.device).get(key) is True:
        return Verdict(True, "")
    with updating_cache(work.device):
        if tuning.remembered(work.device).get(key) is True:
            return Verdict(True, "")
        _announce(work.device)
        if (found := verdict(work, name, choices)).passed:
            tuning.remember(work.device, {key: True})
        return found


@tuning.per_choice
def _require_checked(work: Work, *environment: object) -> None:
    found = verdicts(work, _remembered_verdict)
    failures = "; ".join(f"{name}: {detail}" for name, (passed, detail) in found if not passed)
    require(
        not failures,
        f"kernels failed their check on {device_name(work.device)} ({failures}). "
        "To run without them, put FASTBERT_BACKEND=torch before the same command",
    )


def require_checked_kernels(work: Work) -> None:
    """With the candidates now in force. It is quick enough to call for each batch."""
    if measures_itself(work.device):
        # Sizes with the same bit lengths have the same candidates.
        tokens, heads = (1 << work.tokens.bit_length()) - 1, work.shape.heads
        sequences = ((1 << (work.sequences * heads).bit_length()) - 1) // heads
        work = work._replace(tokens=tokens, sequences=sequences, longest=_rounded_up(work.longest, 32))
        _require_checked(work, dot_precision(work.dtype), tuning.matmul_order(), flash.chosen())
