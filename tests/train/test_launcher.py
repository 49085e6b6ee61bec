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
from transformers import BertConfig, BertForPreTraining

from fastbert.cli import main
from fastbert.data.corpus.stored import Corpus
from fastbert.runs import checkpoint
from tests import importing_from
from tests.train.conftest import logged
from tests.train.forking import free_port, wait_for

ON_CPUS = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def launch(options, module, arguments=(), port=None, gpus_needed=3):
    """With too few GPUs the ranks run on the CPU."""
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--master_addr=127.0.0.1"]
    on_cpus, program = torch.cuda.device_count() < gpus_needed, ["--module", module]
    if on_cpus and torch.cuda.is_available():
        # The launcher overwrites this variable, so each rank must hide the GPUs again.
        program = ["--no_python", "--no_local_rank", "env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", module]
    command = [*launcher, f"--master_port={port or free_port()}", *options, *program, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    environment = os.environ | (ON_CPUS if on_cpus else {})
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes)


def finish(job):
    output = job.communicate(timeout=600)[0]
    assert job.returncode == 0, output[-4000:]
    return output


def ranks_of(job):
    """The launcher's runner has one child on each node, whose children are the ranks."""
    return [rank for child in psutil.Process(job.pid).children() for rank in child.children()]


def test_every_stage_matches_a_plain_loop():
    assert finish(launch(["--num_accelerators=3"], "tests.train.stages")).count("all stages agree") == 3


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
    wait_for(lambda: jobs[0].poll() is not None or (metrics.exists() and metrics.stat().st_size), pause=0.02)
    jobs[1].terminate()
    outputs = [job.communicate(timeout=600)[0] for job in jobs]
    assert "2 x " in outputs[0] and "stopped after step" in outputs[0] and not (tmp_path / "unused").exists()
    stopped = checkpoint.step_of(checkpoint.listed(tmp_path / "one" / "checkpoints")[0])
    assert stopped < 55

    shutil.copytree(tmp_path / "one", tmp_path / "three")
    three = launch(["--num_accelerators=3"], "fastbert", command("three", zero=3, **options))
    main(command("one", **options))
    main(command("whole", **options))
    # Three ranks are slow on two cores.
    metrics = tmp_path / "three" / "metrics.jsonl"
    wait_for(lambda: three.poll() is not None or metrics.read_text().count("\n") >= stopped + 5, pause=0.02)
    three.terminate()
    assert "resuming after step" in three.communicate(timeout=600)[0]
    whole, one, three = (torch.tensor(logged(tmp_path / name)) for name in ("whole", "one", "three"))
    torch.testing.assert_close(one, whole, rtol=1e-4, atol=0)
    torch.testing.assert_close(three, whole[: max(len(three), stopped + 5)], rtol=1e-4, atol=0)


def test_a_dead_rank_ends_the_job(command, tmp_path):
    job, metrics = launch(["--num_accelerators=2"], "fastbert", command(steps=100_000)), tmp_path / "run/metrics.jsonl"
    wait_for(lambda: job.poll() is not None or (metrics.exists() and metrics.stat().st_size), pause=0.02)
    survivor, victim = ranks_of(job)
    victim.send_signal(signal.SIGKILL)
    output = job.communicate(timeout=120)[0]
    assert job.returncode != 0 and not survivor.is_running() and "Traceback" not in output


@pytest.mark.gpu
def test_more_ranks_than_gpus_are_launched_on_the_cpu(command):
    more = torch.cuda.device_count() + 1
    assert "2 x cpu" in finish(launch(["--num_accelerators=2"], "fastbert", command(steps=1), gpus_needed=more))


FAILING_RANK = """
import os, torch
from fastbert.cli import run_as_process
from fastbert.train.engine import Engine

if os.environ["RANK"] == "1":
    Engine.step = lambda *_: torch.empty(1 << 50, device="cuda")
run_as_process()
"""


@pytest.mark.two_gpus
def test_a_rank_that_runs_out_of_memory_ends_the_job_at_once(command, tmp_path, monkeypatch):
    """The other rank is then in a collective, for up to ten minutes."""
    (tmp_path / "failing.py").write_text(FAILING_RANK)
    monkeypatch.setenv("PYTHONPATH", importing_from(tmp_path)["PYTHONPATH"])
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    job = launch(["--num_gpus=2"], "failing", command(), gpus_needed=2)
    try:
        output = job.communicate(timeout=180)[0]
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise
    assert job.returncode and "fastbert: out of memory" in output, output[-4000:]


@pytest.mark.two_gpus
@pytest.mark.parametrize("width", [768, 384], ids=["BERT-base's width", "MiniLM's"])
def test_pretraining_at_its_defaults_follows_the_reference_path(width, shared_data, tmp_path, monkeypatch):
    """The kernels in bf16 under ZeRO on two devices, against PyTorch's references in fp32 in one process."""
    corpus, start = tmp_path / "corpus", tmp_path / "start"
    main(["prepare", str(shared_data / "enwiki/wiki_00"), f"--output={corpus}", "--vocab_size=500", "--workers=1"])
    tokenizer = Corpus.open(corpus).tokenizer
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2}
    BertForPreTraining(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(start)
    tokenizer.save_pretrained(start)
    flags = {"data": corpus, "model": start, "batch_size": 4, "steps": 8, "dropout": 0}
    flags |= {"log_every": 1, "eval_count": 4}
    arguments = ["pretrain", *(f"--{name}={value}" for name, value in flags.items())]

    monkeypatch.delenv("FASTBERT_BACKEND", raising=False)
    job = launch(["--num_gpus=2"], "fastbert", [*arguments, f"--output={tmp_path / 'run'}"], gpus_needed=2)
    (announced,) = [line for line in finish(job).splitlines() if line.startswith("2 x ")]
    assert all(word in announced for word in ("cuda", "triton", "bfloat16", "ZeRO 2")), announced
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    main([*arguments, f"--output={tmp_path / 'reference'}", "--precision=fp32", "--cuda_graphs=false"])

    keys = ("mlm_loss", "nsp_loss", "grad_norm")
    found, expected = (torch.tensor(logged(tmp_path / name, keys)) for name in ("run", "reference"))
    assert expected[4:, 0].mean() < expected[0, 0] - 0.1
    torch.testing.assert_close(found[:, :2], expected[:, :2], rtol=0, atol=0.01)
    torch.testing.assert_close(found[:, 2], expected[:, 2], rtol=0.02, atol=0)
