"""Several ranks under the real `deepspeed` launcher."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from fastbert.cli import main
from fastbert.train import checkpoint
from tests.train.conftest import logged
from tests.train.forking import free_port, wait_for

# These use CPU ranks wherever there are too few GPUs.
ENVIRONMENT = {} if torch.cuda.device_count() >= 3 else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def launch(options, module, arguments=(), port=None):
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--master_addr=127.0.0.1"]
    command = [*launcher, f"--master_port={port or free_port()}", *options, "--module", module, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | ENVIRONMENT, **pipes)


def finish(job):
    output = job.communicate(timeout=600)[0]
    assert job.returncode == 0, output[-4000:]
    return output


def ranks_of(job):
    children = psutil.Process(job.pid).children(recursive=True)
    return [child for child in children if any(word.startswith("--local_rank=") for word in child.cmdline())]


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_stage_matches_a_plain_loop(ranks):
    assert finish(launch([f"--num_accelerators={ranks}"], "tests.train.stages")).count("all stages agree") == ranks


def test_a_run_saved_on_two_nodes_goes_on_under_one_rank_and_under_three(command, tmp_path):
    options = {"dropout": 0, "steps": 60, "save_every": 0}
    (tmp_path / "hosts").write_text("first slots=1\nsecond slots=1\n")
    node, port = [f"--hostfile={tmp_path / 'hosts'}", "--no_ssh"], free_port()
    # The second node is given a folder of its own, as it would have with no shared file system.
    jobs = [
        launch([*node, f"--node_rank={rank}"], "fastbert", command(output, **options), port)
        for rank, output in enumerate(("one", "unused"))
    ]
    metrics = tmp_path / "one" / "metrics.jsonl"
    wait_for(lambda: jobs[0].poll() is not None or (metrics.exists() and metrics.stat().st_size))
    ranks_of(jobs[1])[0].terminate()
    outputs = [job.communicate(timeout=600)[0] for job in jobs]
    assert "2 x " in outputs[0] and "stopped after step" in outputs[0] and not (tmp_path / "unused").exists()
    assert int(checkpoint.listed(tmp_path / "one" / "checkpoints")[0].name[5:]) < 60

    shutil.copytree(tmp_path / "one", tmp_path / "three")
    three = launch(["--num_accelerators=3"], "fastbert", command("three", zero=3, **options))
    main(command("one", **options))
    main(command("whole", **options))
    assert "resuming after step" in finish(three)
    whole = torch.tensor(logged(tmp_path / "whole"))
    for name in ("one", "three"):
        torch.testing.assert_close(torch.tensor(logged(tmp_path / name)), whole, rtol=1e-4, atol=0)


def test_a_dead_rank_ends_the_job(command, tmp_path):
    job, metrics = launch(["--num_accelerators=2"], "fastbert", command(steps=100_000)), tmp_path / "run/metrics.jsonl"
    wait_for(lambda: job.poll() is not None or (metrics.exists() and metrics.stat().st_size))
    survivor, victim = ranks_of(job)
    victim.send_signal(signal.SIGKILL)
    output = job.communicate(timeout=120)[0]
    assert job.returncode != 0 and not survivor.is_running() and "Traceback" not in output
