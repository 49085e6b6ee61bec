"""One run meets every mishap, in a seeded order. FASTBERT_SOAK=N makes it meet each N times, on up to three ranks."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastbert.data.corpus.stored import Corpus
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings
from tests import DEVICE
from tests.train.conftest import assert_same_run, logged
from tests.train.forking import MISHAPS

ROUNDS = int(os.environ.get("FASTBERT_SOAK", "1"))
STATUS = {"SIGINT": 130, "SIGHUP": 129, "SIGTERM": 143, "closed log": 143, "full disk": 143}


def plan(mishaps, ranks):
    """Each start takes at most 7 steps."""
    draw, mishaps = random.Random(ROUNDS), mishaps * ROUNDS
    counts = [ranks[number % len(ranks)] for number in range(len(mishaps))]
    draw.shuffle(mishaps)
    return [(count, mishap, draw.randint(1, 3)) for count, mishap in zip(counts, mishaps, strict=True)] + [(1, None, 0)]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a process that has imported DeepSpeed cannot fork a CUDA one")
def test_a_run_outlives_every_mishap(command, corpus, tmp_path, monkeypatch):
    """On one rank no bit changes. On changing ranks, with dropout off, only the rounding does."""
    options = {"batch_size": 8, "save_every": 2, "eval_every": 5}
    mixed, killed = options | {"steps": 40 * ROUNDS, "dropout": 0}, options | {"steps": 20 * ROUNDS}
    assert ExampleStream([Corpus.open(corpus)], "train", ExampleSettings(seq_len=64)).epoch_size < 8 * 40
    runs = [
        (command("mixed", **mixed), plan(list(MISHAPS), [1, 2, 1] if ROUNDS == 1 else [1, 2, 3, 2])),
        (command("killed", **killed), plan([name for name in MISHAPS if name.startswith("kill")], [1])),
    ]
    # With --zero, DeepSpeed pays for its first start before the forks.
    uninterrupted = [command("plain", zero=2, **mixed), command("whole", **killed)]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script = [sys.executable, "-m", "tests.train.forking", json.dumps([uninterrupted, runs])]
    done = subprocess.run(script, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    expected = [
        [[STATUS.get(mishap, -9) if mishap else 0] * ranks for ranks, mishap, _ in starts] for _, starts in runs
    ]
    assert json.loads(done.stdout.splitlines()[-1]) == expected, done.stderr[-3000:]

    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    ours, plain = (load_file(tmp_path / name / "model/model.safetensors") for name in ("mixed", "plain"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)
    ours, plain = (torch.tensor(logged(tmp_path / name)) for name in ("mixed", "plain"))
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=0)
    assert not list(tmp_path.rglob("*.draft"))
