"""best/, --metric and --patience."""

import errno
import json
import os
import shutil

import pandas as pd
import pytest

import fastbert
from fastbert.cli import main
from fastbert.tasks.task import Task
from fastbert.train.loop import Loop
from tests.runs.test_resume import contents, edit, swap, zero_the_middle
from tests.train.conftest import saved_steps, weights

pytestmark = pytest.mark.usefixtures("no_pictures")
# After each epoch of four steps.
SCORES = {"accuracy": [0.5, 0.9, 0.6, 0.9, 0.7, 0.8], "f1": [0.1, 0.4, 0.3, 0.5, 0.8, 0.7]}
SCORES["loss"] = [0.9, 0.5, 0.2, 0.4, 0.2, 0.6]


@pytest.fixture
def scripted(monkeypatch):
    score = Loop._score

    def by_epoch(loop):
        monkeypatch.setattr(Task, "metrics", lambda *_: {name: x[loop.step // 4 - 1] for name, x in SCORES.items()})
        score(loop)

    monkeypatch.setattr(Task, "metrics", lambda *_: dict.fromkeys(SCORES, 0.0))
    monkeypatch.setattr(Loop, "_score", by_epoch)


def best_step(run):
    step = json.loads((run / "best/best.json").read_text())["step"]
    saved = run / f"checkpoints/step-{step:09d}/model/model.safetensors"
    assert (run / "best/model.safetensors").read_bytes() == saved.read_bytes()
    return step


@pytest.mark.parametrize(("flags", "step"), [({}, 8), ({"metric": "f1"}, 20), ({"metric": "loss"}, 12)])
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


def as_version_1(best):
    edit(best / "best.json", lambda stored: [stored.pop("crc32"), stored.pop("seal"), stored.update(format_version=1)])


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda best: zero_the_middle(best / "model.safetensors"), "best/model.safetensors is damaged"),
        (lambda best: swap(best / "best.json", b"0.9", b"0.1"), "best/best.json is damaged"),
        (lambda best: (as_version_1(best), os.truncate(best / "tokenizer.json", 9)), "best/tokenizer.json is damaged"),
        (shutil.rmtree, "best/ is missing"),
    ],
)
def test_a_finished_runs_best_is_checked_and_found_again(finetune, scripted, tmp_path, capsys, harm, cause):
    arguments, run = finetune(epochs=3, save_every=4), tmp_path / "run"
    main(arguments)
    before = contents(run / "best"), weights(run)
    harm(run / "best")
    main(arguments)
    assert f"was finished, but its {cause}" in capsys.readouterr().err
    assert (contents(run / "best"), weights(run)) == before and best_step(run) == 8
    assert (run / "damaged-best").exists() == ("damaged" in cause)


def test_an_edited_card_and_the_first_format_are_no_damage_and_a_newer_one_is_kept(finetune, refusal, tmp_path):
    main(finetune(epochs=1))
    for change in (lambda best: (best / "README.md").write_text("Mine"), as_version_1):
        change(tmp_path / "run/best")
        before = contents(tmp_path / "run")
        main(finetune(epochs=1))
        assert contents(tmp_path / "run") == before
    edit(tmp_path / "run/best/best.json", lambda stored: stored.update(format_version=99))
    assert "format version 99: upgrade fastbert" in refusal(finetune(epochs=1))


def test_a_best_that_finds_no_room_stops_nothing(finetune, scripted, after_step, monkeypatch, tmp_path, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as disk:
        after_step(5, lambda _: disk.setattr("fastbert.runs.best.write_json", full))
        after_step(9, lambda _: disk.undo())
        main(finetune(epochs=3, save_every=4))
    assert "the best model so far, of step 8, is lost" in capsys.readouterr().err
    # Step 12 is not as good as the lost one, but better than what best/ held.
    assert best_step(tmp_path / "run") == 12


def test_a_best_from_a_dropped_decay_says_so(finetune, scripted, tmp_path, capsys):
    for epochs in (2, 3, 3):
        main(finetune(epochs=epochs, schedule="wsd"))
    stored, said = json.loads((tmp_path / "run/best/best.json").read_text()), capsys.readouterr().err
    assert (stored["step"], stored["from_decay_of"]) == (8, 8) and "is already finished" in said
    assert said.count("of step 8 in the decay of the 8-step run that was extended") == 1


def test_the_best_has_its_own_mistakes_even_after_a_resume(finetune, scripted, stop_at, tmp_path, capsys):
    arguments, run = finetune(epochs=3, lr=1e-3), tmp_path / "run"
    stop_at(arguments, 10)
    main(arguments)
    assert "best is the best by accuracy, of step 8, with accuracy 0.9000" in capsys.readouterr().err
    for model, review in (("best", run / "best-review"), ("model", run)):
        fastbert.evaluate(model=run / model, data=tmp_path / "labelled.csv", output=tmp_path / model, precision="fp32")
        found, wanted = (pd.read_csv(folder / "mistakes.csv") for folder in (review, tmp_path / model))
        pd.testing.assert_frame_equal(found, wanted, rtol=1e-5)
    assert (run / "mistakes.csv").read_text() != (run / "best-review/mistakes.csv").read_text()


def test_an_unknown_metric_is_refused_before_training(finetune, refusal, tmp_path):
    assert "--metric acuracy is not among this task's: accuracy" in refusal(finetune(metric="acuracy"))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_on_noisy_labels_the_best_outlasts_the_last(cases, hub, tmp_path):
    train, dev = (cases / f"tasks/noisy_{part}.csv" for part in ("train", "dev"))
    flags = {"task": "classify", "model": "google/bert_uncased_L-2_H-128_A-2", "epochs": 10, "batch_size": 16}
    last = fastbert.finetune(train=train, dev=dev, output=tmp_path, lr=1e-3, **flags)
    assert last["accuracy"] < fastbert.evaluate(model=tmp_path / "best", data=dev)["accuracy"] == 1
