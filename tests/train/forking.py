"""Restarts runs many times, forking them from one process that has already paid for the imports.

`python -m tests.train.forking PLANS` takes two lists as JSON. The first has the arguments of runs that go through in
this process. The second has for each run its arguments, and for each of its starts the number of ranks, a mishap and
the step that it comes in. It prints each start's exit statuses. Forking needs OMP_NUM_THREADS=1.
"""

import contextlib
import itertools
import json
import os
import resource
import signal
import sys
import time
import traceback

from benchmarks.check import free_port
from fastbert import files
from fastbert.cli import main
from fastbert.runs import checkpoint
from fastbert.runs.logs import RunLog
from fastbert.train.engine import Engine


def wait_for(condition, pause=0.0005):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


@contextlib.contextmanager
def file_size_limit(size):
    """To every library it is a full disk: a write is cut short, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def on_call(owner, name, count, action):
    calls, function = itertools.count(1), getattr(owner, name)

    def counted(*arguments):
        if next(calls) == count:
            action()
        return function(*arguments)

    setattr(owner, name, counted)


def kill_all():
    os.killpg(0, signal.SIGKILL)


def kill_soon():
    """At any moment of the next few steps and saves."""
    signal.signal(signal.SIGALRM, lambda *_: kill_all())
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    on_call(Engine, "step", 3, kill_all)


def close_the_log():
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 2)
    on_call(Engine, "step", 3, MISHAPS["SIGTERM"])


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    on_call(Engine, "step", 3, MISHAPS["SIGTERM"])


MISHAPS = {
    "kill": kill_soon,
    "kill while saving": lambda: on_call(checkpoint, "save_file", 2, kill_all),
    "kill while pruning": lambda: on_call(files, "_delete", 3, kill_all),
    "closed log": close_the_log,
    "full disk": fill_the_disk,
} | {name: lambda name=name: signal.raise_signal(signal.Signals[name]) for name in ("SIGINT", "SIGTERM", "SIGHUP")}


def be_a_rank(arguments, rank, ranks, mishap, step):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    # A signal goes to the last rank alone. All else happens to the leader.
    if mishap and rank == (ranks - 1 if mishap.startswith("SIG") else 0):
        on_call(Engine, "step", step, MISHAPS[mishap])
    try:
        main(arguments)
    except SystemExit as stop:
        return stop.code
    return 0


def start(arguments, ranks, mishap, step):
    """Returns each rank's exit status. The ranks have a process group of their own, so that one kill takes them all."""
    group, children = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}, []
    for rank in range(ranks):
        if child := os.fork():
            children.append(child)
            os.setpgid(child, children[0])
            continue
        status = 1
        try:
            os.setpgid(0, children[0] if children else 0)
            os.dup2(2, 1)
            os.environ.update(group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
            status = be_a_rank(arguments, rank, ranks, mishap, step)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


if __name__ == "__main__":
    uninterrupted, interrupted = json.loads(sys.argv[1])
    RunLog._draw = lambda _: None
    for arguments in uninterrupted:
        main(arguments)
    sys.stdout.flush()
    print(json.dumps([[start(arguments, *plan) for plan in starts] for arguments, starts in interrupted]))
