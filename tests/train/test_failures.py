"""Divergence is never called a success, and no loss of a disk, a log or a launcher loses the run."""

import contextlib
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastbert
from fastbert import files
from fastbert.cli import main, parse
from fastbert.errors import InputError, require
from fastbert.runs.folder import RunFolder
from fastbert.runs.logs import RunLog
from fastbert.settings import PretrainSettings
from fastbert.tasks import pretraining
from fastbert.train.loop import Loop
from tests.train.conftest import assert_same_run, logged, saved_steps, weights
from tests.train.forking import file_size_limit

pytestmark = pytest.mark.usefixtures("no_pictures")


def nothing_published(run):
    return not (run / "model").exists() and not (run / "results.json").exists()


def test_a_short_run_that_diverges_publishes_nothing(finetune, refusal, tmp_path):
    for _ in range(2):
        assert "training diverged" in refusal(finetune(steps=12, lr=1e12)) and nothing_published(tmp_path / "run")


def test_gradients_that_stay_not_finite_stop_the_run(command, refusal, monkeypatch, tmp_path):
    loss_sums = pretraining.loss_sums
    monkeypatch.setattr(pretraining.Training, "loss_sums", staticmethod(lambda *x: loss_sums(*x) * torch.nan))
    message = refusal(command(steps=100, batch_size=1))
    assert "not finite for 30 steps in a row" in message and "no good checkpoint" in message
    assert not (tmp_path / "run" / "checkpoints").exists()


def spoil_the_loss(engine):
    loss_sums = engine.loss_sums
    engine.loss_sums, engine.pass_graphs = lambda *x: loss_sums(*x) * torch.nan, None


def scale_the_weights(engine, factor, part=""):
    masters = engine.optimizer.collect("master")
    for name in masters:
        masters[name] *= factor if part in name else 1
    engine.optimizer.distribute("master", masters)


@pytest.mark.parametrize(
    ("step", "harm", "cause", "good"),
    [
        (4, spoil_the_loss, "the gradient was not finite for 4 steps in a row", 3),
        (8, lambda engine: scale_the_weights(engine, torch.inf, "position"), "the weights after step 8", 6),
        (6, lambda engine: scale_the_weights(engine, 1e30), "the model's outputs after step 6", 3),
    ],
)
def test_divergence_near_the_end_keeps_a_good_checkpoint(
    command, refusal, after_step, tmp_path, step, harm, cause, good
):
    after_step(step, harm)
    message, run = refusal(command(keep_checkpoints=1)), tmp_path / "run"
    assert cause in message and f"last good checkpoint is {run}/checkpoints/step-{good:09d}" in message
    assert nothing_published(run) and saved_steps(run) == [good]


def test_a_run_that_ends_far_worse_than_it_began_publishes_nothing(command, finetune, refusal, tmp_path):
    for name, arguments in (("pre", command("pre", lr=3)), ("tune", finetune("tune", lr=30, steps=3))):
        # The second time it resumes from its last checkpoint.
        for _ in range(2):
            assert "the loss on its own training examples went from" in refusal(arguments)
            assert nothing_published(tmp_path / name) and not (tmp_path / name / "best").exists()


def test_overfitting_is_no_failure(finetune, tmp_path):
    rows = [f"the {word} of line 1,{label}" for word, label in (("class", "value"), ("value", "class"))]
    (tmp_path / "opposite.csv").write_text("\n".join(["text,label", *rows]))
    main(finetune(dev=tmp_path / "opposite.csv", epochs=20, lr=5e-3, dropout=0, eval_every=0))
    assert json.loads((tmp_path / "run/results.json").read_text())["loss"] > 3


def test_missing_a_rare_class_of_great_weight_is_no_failure(start, tmp_path):
    rows = [{"text": "the line", "label": "rare" if n % 50 == 0 else "usual"} for n in range(100)]
    flags = {"task": "classify", "dev": "none", "seq_len": 8, "batch_size": 2, "epochs": 1, "lr": 0.01}
    fastbert.finetune(model=start, train=rows, output=tmp_path, class_weights="balanced", **flags)
    assert fastbert.predict(model=tmp_path / "model", data=["the line"])[0]["scores"]["rare"] < 0.03


def test_balancing_a_model_that_was_trained_without_is_no_failure(start, tmp_path):
    rows = [{"text": "the line", "labels": [f"label {n % 40}"]} for n in range(40)]
    flags = {"task": "multilabel", "train": rows, "dev": "none", "seq_len": 8, "batch_size": 40, "lr": 0.03}
    fastbert.finetune(model=start, output=tmp_path / "plain", steps=20, **flags)
    fastbert.finetune(
        model=tmp_path / "plain/model", output=tmp_path / "run", steps=30, class_weights="balanced", **flags
    )
    assert fastbert.predict(model=tmp_path / "run/model", data=["the line"])[0]["scores"]["label 0"] > 0.4


def test_a_model_that_follows_one_rare_large_number_is_no_failure(start, tmp_path):
    rows = [{"text": "the line", "label": 0.0}] * 3000
    rows[np.random.default_rng([0, 0]).permutation(len(rows))[-1]] = {"text": "the line", "label": 1e4}
    flags = {"task": "regress", "dev": "none", "seq_len": 8, "batch_size": 3000, "steps": 12, "lr": 0.02}
    fastbert.finetune(model=start, train=rows, output=tmp_path, **flags)
    assert fastbert.predict(model=tmp_path / "model", data=["the line"])[0]["score"] > 1


@pytest.mark.parametrize("moment", [(Loop, "_evaluate"), (RunFolder, "publish"), (RunLog, "close")])
def test_ctrl_c_after_the_last_step_is_raised_and_loses_nothing(command, whole, tmp_path, monkeypatch, moment):
    own = getattr(*moment)

    def interrupted(self, *arguments):
        if saved_steps(tmp_path / "run")[-1:] == [8]:
            os.kill(os.getpid(), signal.SIGINT)
        return own(self, *arguments)

    monkeypatch.setattr(*moment, interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_without_the_cli(command())
    assert_same_run(tmp_path / "run", whole)


def test_scores_that_are_not_finite_are_not_written(command, refusal, after_step, monkeypatch, tmp_path):
    after_step(8, lambda _: monkeypatch.setattr(pretraining.Scoring, "metrics", lambda *_: {"mlm_loss": torch.inf}))
    message, run = refusal(command(keep_checkpoints=1)), tmp_path / "run"
    assert "held-out scores after step 8" in message and "step-000000006" in message and 6 in saved_steps(run)
    assert nothing_published(run) and '"step": 8' not in (run / "heldout.jsonl").read_text()


def test_fp16_may_skip_its_last_steps_to_find_a_scale(command, after_step, tmp_path):
    after_step(6, lambda engine: engine.optimizer.counters["loss_scale"].fill_(2.0**40))
    main(command(precision="fp16"))
    assert logged(tmp_path / "run", ["grad_norm"])[-2:] == [[None], [None]] and weights(tmp_path / "run")


def test_damage_found_in_the_data_is_named_after_a_save(command, refusal, monkeypatch, tmp_path):
    batch = pretraining.Training.batch

    def checked(training, numbers):
        require(numbers.max() < 30, "tokens.bin is damaged")
        return batch(training, numbers)

    monkeypatch.setattr(pretraining.Training, "batch", checked)
    assert "tokens.bin is damaged" in refusal(command()) and saved_steps(tmp_path / "run") == [3, 5]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def disk(whole, tmp_path, monkeypatch):
    """`disk(2.5)` leaves the run room for that many checkpoints, beside its logs."""
    flush, usage, room, run = files._flush, shutil.disk_usage(tmp_path), [0], tmp_path / "run"

    def checked_flush(path):
        if size_of(run) > room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(path)

    monkeypatch.setattr(files, "_flush", checked_flush)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=max(room[0] - size_of(run), 0)))
    return lambda count: room.__setitem__(0, int(count * size_of(whole / "checkpoints/step-000000008")) + 12_000)


@pytest.mark.parametrize(
    ("room", "warning", "kept"), [(2.1, "older checkpoints will give way", [8]), (1.6, "no checkpoint can", [2])]
)
def test_on_a_small_disk_the_newest_work_comes_first(command, disk, whole, tmp_path, capsys, room, warning, kept):
    disk(room)
    main(command(save_every=2))
    assert warning in capsys.readouterr().err.partition("held out")[0]
    assert saved_steps(tmp_path / "run") == kept
    assert_same_run(tmp_path / "run", whole)


def test_a_disk_that_could_never_hold_the_run_is_refused_at_the_start(command, disk, refusal, tmp_path):
    disk(1)
    assert "has room for" in refusal(command()) and not (tmp_path / "run/metrics.jsonl").exists()


def test_a_disk_that_fills_keeps_one_checkpoint_that_is_whole(command, disk, refusal, after_step, whole, tmp_path):
    run = tmp_path / "run"
    disk(9)
    after_step(7, lambda _: (disk(0), os.truncate(run / "checkpoints/step-000000006/mean.safetensors", 9)))
    assert f"the same command finishes the run from {run}/checkpoints/step-000000003" in refusal(command())
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000000003"]
    disk(9)
    main(command())
    assert_same_run(run, whole)


def test_logs_that_cannot_grow_stop_nothing_and_go_on_later(command, after_step, whole, tmp_path, capsys):
    run = tmp_path / "run"
    with contextlib.ExitStack() as limit:
        after_step(2, lambda _: limit.enter_context(file_size_limit(700)))
        after_step(6, lambda _: limit.close())
        main(command())
    err, steps = capsys.readouterr().err, [step for (step,) in logged(run, ["step"])]
    assert "cannot write the logs" in err and "the checkpoint of step 3 is lost" in err
    assert steps[0] == 1 and steps[-3:] == [6, 7, 8] and 4 not in steps and weights(run) == weights(whole)
    assert EventAccumulator(str(run / "tensorboard")).Reload().Scalars("metrics/loss")[-1].step == 8


def test_tensorboard_forgets_the_steps_that_are_done_again(command, finished):
    for name in ("model", "checkpoints/step-000000008"):
        shutil.rmtree(finished / name)
    main(command())
    scalars = EventAccumulator(str(finished / "tensorboard")).Reload().Scalars("metrics/loss")
    assert [[x.step, pytest.approx(x.value)] for x in scalars] == logged(finished, ["step", "loss"])


def run_without_the_cli(arguments):
    fastbert.pretrain(**vars(parse(PretrainSettings, "", arguments[1:])))


@pytest.mark.parametrize("fate", ["closed pipe", "full", "closed"])
def test_a_dead_standard_error_stops_nothing(command, whole, tmp_path, monkeypatch, fate):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", buffering=0) as pipe, open("/dev/full", "wb", buffering=0) as full:
        stream = io.TextIOWrapper(full if fate == "full" else pipe, write_through=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", None if fate == "closed" else stream)
            run_without_the_cli(command())
    assert_same_run(tmp_path / "run", whole)


def test_a_hangup_saves_and_stops_but_not_under_nohup(command, stop_at, after_step, whole, tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        stop_at(command(), 2, signal.SIGHUP)
        assert saved_steps(tmp_path / "run") == [2]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        after_step(2, lambda _: os.kill(os.getpid(), signal.SIGHUP))
        main(command())
    finally:
        signal.signal(signal.SIGHUP, before)
    assert_same_run(tmp_path / "run", whole)


WAITING_RANK = """
import time
from fastbert.train.stopping import StopRequest
request = StopRequest(launched=True)
print(request.poll(), flush=True)
input()
time.sleep(1.1)
print(int(request.poll()))
"""


@pytest.mark.parametrize(("outermost", "asked"), [("deepspeed", signal.SIGTERM), ("script", 0)])
def test_a_rank_stops_when_its_launcher_is_gone_but_not_when_its_shell_is(tmp_path, outermost, asked):
    programs = [tmp_path / outermost, tmp_path / "deepspeed.launcher.runner"]
    for program in programs:
        program.write_text('"$@"\nexit')
    words = ["sh", programs[0], "env", "A=1", "sh", programs[1], sys.executable, "-c", WAITING_RANK]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=Path(__file__).parents[2], **pipes) as job:
        assert job.stdout.readline() == "0\n"
        job.kill()
        job.wait()
        assert job.communicate("\n")[0] == f"{asked:d}\n"


def test_runs_in_a_thread_or_not_leave_nothing_behind(command, finetune, after_step, whole, tmp_path):
    def held():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        opened = [file.path for file in psutil.Process().open_files() if file.path.startswith(f"{tmp_path}/")]
        return handlers, opened, set(threading.enumerate())

    def fail(_):
        raise InputError("stopped")

    main(finetune("first", steps=1))
    before = held()
    after_step(4, fail)
    with pytest.raises(InputError) as failure:
        run_without_the_cli(command())
    # The traceback is still held, as it is in a notebook.
    assert failure.traceback and held() == before
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run_without_the_cli, command()).result()
    assert held() == before
    assert_same_run(tmp_path / "run", whole)


def test_a_lone_process_listens_on_no_port(finetune, after_step, tmp_path):
    def listening():
        return {socket.laddr for socket in psutil.Process().net_connections() if socket.status == psutil.CONN_LISTEN}

    # Other tests may have left a port open, but no process group.
    before, in_training = listening(), []
    after_step(1, lambda _: in_training.append((listening() - before, torch.distributed.is_initialized())))
    main(finetune(steps=1))
    main(
        ["predict", f"--model={tmp_path}/run/model", f"--data={tmp_path}/labelled.csv", f"--output={tmp_path}/a.jsonl"]
    )
    assert in_training == [(set(), False)] and listening() <= before and not torch.distributed.is_initialized()
