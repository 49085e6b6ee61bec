"""No lost work."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastbert.cli import main
from fastbert.data.corpus.stored import Corpus
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings
from fastbert.train import checkpoint, optimizer
from fastbert.train.engine import Engine
from fastbert.train.folder import RunFolder
from tests import DEVICE
from tests.train.conftest import logged, weights


def assert_same_run(left, right):
    assert weights(left) == weights(right) and logged(left) == logged(right)
    assert all((left / name).read_text() == (right / name).read_text() for name in ("results.json", "heldout.jsonl"))


@pytest.mark.parametrize(
    ("number", "options"),
    [(signal.SIGTERM, {"precision": "bf16", "zero": 3, "optimizer": "lamb"}), (signal.SIGINT, {"micro_batch_size": 2})],
)
def test_a_signal_saves_and_the_same_command_resumes(command, stop_at, tmp_path, number, options):
    main(command("whole", eval_every=2, **options))
    stop_at(command(eval_every=2, **options), 4, number)
    assert checkpoint.listed(tmp_path / "run/checkpoints")[0].name == "step-000000004"
    main(command(eval_every=2, **options))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_the_loss_scale_resumes(command, stop_at, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "LOSS_SCALE_WINDOW", 3)
    main(command("whole", precision="fp16"))
    stop_at(command(precision="fp16"), 4)
    main(command(precision="fp16"))
    ours, whole = (logged(tmp_path / name, ["loss_scale"]) for name in ("run", "whole"))
    assert ours == whole and whole[3] != [optimizer.FIRST_LOSS_SCALE]
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a process that has imported DeepSpeed cannot fork a CUDA one")
def test_sigkill_at_random_moments_changes_no_bit(command, corpus, tmp_path):
    """FASTBERT_TEST_KILLS=20 FASTBERT_TEST_RANKS=2 is the long version."""
    kills, ranks = os.environ.get("FASTBERT_TEST_KILLS", "4"), os.environ.get("FASTBERT_TEST_RANKS", "1")
    options = {"steps": 12 * int(kills), "batch_size": 16, "save_every": 2, "eval_every": 25}
    assert ExampleStream([Corpus.open(corpus)], "train", ExampleSettings(seq_len=64)).epoch_size < 16 * 48

    def run(output, kills):
        script = [sys.executable, "-m", "tests.train.forking", kills, ranks, *command(output, **options)]
        done = subprocess.run(script, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return int(done.stdout.split()[-1])

    assert run("whole", "0") == 0 < run("run", kills)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_truncated_file_costs_only_the_newest_checkpoint(command, stop_at, refusal, tmp_path, capsys):
    main(command("whole"))
    stop_at(command(), 4)
    newest, older = checkpoint.listed(tmp_path / "run/checkpoints")
    os.truncate(newest / "mean.safetensors", 1000)
    hopeless = shutil.copytree(tmp_path / "run", tmp_path / "hopeless")
    main(command())
    assert f"(mean.safetensors is damaged): going back to {older.name}" in capsys.readouterr().err
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    (hopeless / "checkpoints" / older.name / "state.json").write_text("")
    assert "no older one can" in refusal(command("hopeless"))


def test_a_full_disk_costs_only_the_checkpoint_being_written(command, stop_at, tmp_path, monkeypatch, capsys):
    save_file = checkpoint.save_file

    def fill_up(tensors, path):
        if "step-000000003" not in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_file(tensors, path)

    monkeypatch.setattr(checkpoint, "save_file", fill_up)
    stop_at(command(keep_checkpoints=1, steps=10), 7)
    assert "the checkpoint of step 6 is lost, and earlier ones are kept" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000003"]


def test_changes_that_would_spoil_a_run_are_refused_and_others_are_not(command, stop_at, refusal, corpus, tmp_path):
    main(command("whole", dropout=0))
    stop_at(command(dropout=0), 4)
    assert "--batch_size was 6, not 8; --lr was 0.001, not 0.002" in refusal(command(dropout=0, lr=2e-3, batch_size=8))
    assert "--data has other contents" in refusal([*command(dropout=0), "--data", str(corpus), str(corpus)])
    moved = shutil.copytree(corpus, tmp_path / "moved")
    main(command(dropout=0, data=moved, zero=1, micro_batch_size=2))
    ours, whole = (torch.tensor(logged(tmp_path / name)) for name in ("run", "whole"))
    torch.testing.assert_close(ours, whole, rtol=1e-5, atol=0)


def test_a_finished_run_is_left_alone_and_a_second_job_is_refused(command, refusal, tmp_path, capsys, monkeypatch):
    main(command(steps=1))
    first, release = capsys.readouterr().out, RunFolder.release
    holders = []
    monkeypatch.setattr(RunFolder, "release", lambda folder: holders.append(folder))
    monkeypatch.setattr(Engine, "step", None)
    main(command(steps=1))
    assert capsys.readouterr().out == first
    assert "is in use by another job" in refusal(command(steps=1))
    for folder in holders:
        release(folder)


def test_a_newer_format_is_refused_and_kept(command, stop_at, refusal, tmp_path):
    stop_at(command(), 1)
    (state,) = (tmp_path / "run").glob("checkpoints/*/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    assert "format version 2: upgrade fastbert" in refusal(command()) and state.exists()
