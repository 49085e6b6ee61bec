"""Kills and restarts a run many times, forking it from one process that has already paid for the imports.

`python -m tests.train.forking KILLS RANKS ARGUMENT...` prints how many kills found a checkpoint half written.
"""

import functools
import importlib
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import matplotlib.figure  # noqa: F401
import torch.utils.tensorboard  # noqa: F401

import fastbert.tasks.pretraining_setup
import fastbert.train.loop  # noqa: F401
from fastbert.cli import main


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(arguments, ranks):
    group, children = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}, []
    for rank in range(ranks):
        if child := os.fork():
            children.append(child)
            continue
        status = 1
        try:
            os.environ.update(group, RANK=str(rank), LOCAL_RANK=str(rank))
            main(arguments)
            status = 0
        finally:
            os._exit(status)
    return children


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def kill_often(kills, ranks, arguments):
    importlib.import_module("fastbert.train.zero")
    run = Path(next(flag for flag in arguments if flag.startswith("--output="))[9:])
    draw, torn = random.Random(0), 0

    def progress():
        return (run / "metrics.jsonl").stat().st_mtime_ns if (run / "metrics.jsonl").exists() else 0

    def saving(since):
        try:
            return any(path.stat().st_mtime_ns > since for path in run.glob("checkpoints/.step-*"))
        except FileNotFoundError:
            return False

    for kill in range(kills):
        before, children = progress(), start(arguments, ranks)
        if kill % 4:
            wait_for(lambda before=before: progress() != before)
        if kill % 2:
            wait_for(functools.partial(saving, progress()))
        time.sleep(draw.uniform(0, 0.01 if kill % 2 else 0.3))
        for child in children:
            os.kill(child, signal.SIGKILL)
        assert all(os.WIFSIGNALED(os.waitpid(child, 0)[1]) for child in children), "the run ended before its kill"
        torn += saving(before)
    assert all(os.waitpid(child, 0)[1] == 0 for child in start(arguments, ranks))
    return torn


if __name__ == "__main__":
    print(kill_often(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
