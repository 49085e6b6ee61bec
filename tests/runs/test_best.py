"""best/, --metric and --patience."""

import json
import shutil

import pytest

import fastbert
from fastbert.cli import main
from fastbert.tasks.task import Task
from fastbert.train.loop import Loop
from tests.train.conftest import saved_steps

pytestmark = pytest.mark.usefixtures("no_pictures")
# After each epoch of four steps.
SCORES = {"accuracy": [0.5, 0.9, 0.6, 0.9, 0.7, 0.8], "f1": [0.1, 0.4, 0.3, 0.5, 0.8, 0.7]}


@pytest.fixture
def scripted(monkeypatch):
    evaluate = Loop._evaluate

    def by_epoch(loop):
        monkeypatch.setattr(Task, "metrics", lambda *_: {name: x[loop.step // 4 - 1] for name, x in SCORES.items()})
        evaluate(loop)

    monkeypatch.setattr(Task, "metrics", lambda *_: dict.fromkeys(SCORES, 0.0))
    monkeypatch.setattr(Loop, "_evaluate", by_epoch)


def best_step(run):
    step = json.loads((run / "best/best.json").read_text())["step"]
    saved = run / f"checkpoints/step-{step:09d}/model/model.safetensors"
    assert (run / "best/model.safetensors").read_bytes() == saved.read_bytes()
    return step


@pytest.mark.parametrize(("flags", "step"), [({}, 8), ({"metric": "f1"}, 20)])
def test_the_best_survives_a_resume_even_from_before_it(finetune, scripted, stop_at, tmp_path, flags, step):
    arguments, run = finetune(epochs=6, save_every=4, keep_checkpoints=9, **flags), tmp_path / "run"
    stop_at(arguments, 10)
    for later in (8, 10):
        shutil.rmtree(run / f"checkpoints/step-{later:09d}")
    # As a kill leaves it between one best and the next.
    (run / "best").rename(run / ".next-best")
    stop_at(arguments, 1)
    assert json.loads((run / "best/best.json").read_text())["step"] == 8
    main(arguments)
    assert best_step(run) == step
    assert json.loads((run / "results.json").read_text())["accuracy"] == 0.8


def test_patience_ends_the_run_and_counts_across_a_resume(finetune, scripted, stop_at, refusal, tmp_path):
    arguments, run = finetune(epochs=6, save_every=100, patience=2), tmp_path / "run"
    stop_at(arguments, 14)
    main(arguments)
    last = (run / "model/model.safetensors").read_bytes()
    shutil.rmtree(run / "model")
    main(arguments)
    assert saved_steps(run) == [14, 16] and (run / "model/model.safetensors").read_bytes() == last
    assert "stopped early, at step 16 of 24" in refusal(finetune(epochs=7, save_every=100, patience=2))
    main(finetune(epochs=6, save_every=100, patience=3))
    assert saved_steps(run) == [16, 20]


def test_a_best_with_no_checkpoint_is_never_taken_for_another_runs(finetune, refusal, tmp_path):
    main(finetune(epochs=1))
    for folder in ("model", "checkpoints"):
        shutil.rmtree(tmp_path / "run" / folder)
    assert "--seed was 0" in refusal(finetune(epochs=1, seed=1))


def test_an_unknown_metric_is_refused_before_training(finetune, refusal, tmp_path):
    assert "--metric acuracy is not among this task's: accuracy" in refusal(finetune(metric="acuracy"))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_on_noisy_labels_the_best_outlasts_the_last(cases, hub, tmp_path):
    train, dev = (cases / f"tasks/noisy_{part}.csv" for part in ("train", "dev"))
    flags = {"task": "classify", "model": "google/bert_uncased_L-2_H-128_A-2", "epochs": 10, "batch_size": 16}
    last = fastbert.finetune(train=train, dev=dev, output=tmp_path, lr=1e-3, **flags)
    assert last["accuracy"] < fastbert.evaluate(model=tmp_path / "best", data=dev)["accuracy"] == 1
