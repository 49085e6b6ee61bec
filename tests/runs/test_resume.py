"""A run goes on where it stopped, only with what it began with, and whatever is damaged in its folder."""

import dataclasses
import json
import os
import shlex
import shutil
import signal

import pytest
import torch

from fastbert.cli import main
from fastbert.files import lock
from fastbert.runs import checkpoint, settings
from fastbert.settings import FinetuneSettings, PretrainSettings
from fastbert.train import optimizer
from fastbert.train.engine import Engine
from tests.train.conftest import assert_same_run, logged, saved_steps, weights

pytestmark = pytest.mark.usefixtures("no_pictures")


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def swap(path, old, new):
    assert len(old) == len(new) and old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(40))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def as_released(run):
    """The same run in the first formats."""
    edit(run / "run.json", lambda stored: [stored.pop(key, None) for key in ("steps", "crc32")])
    edit(run / "run.json", lambda stored: [stored["settings"].pop(key, None) for key in ("schedule", "decay_share")])
    for path in run.glob("checkpoints/*/state.json"):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps({"format_version": 1} | {key: stored[key] for key in ("step", "counters", "crc32")}))


@pytest.fixture
def unfinished(finished):
    """As if killed after its last checkpoint, which is of step 8. It has one of step 6 too."""
    shutil.rmtree(finished / "model")
    (finished / "results.json").unlink()
    return finished


@pytest.mark.parametrize(
    ("number", "options"),
    [(signal.SIGTERM, {"precision": "bf16", "zero": 3, "optimizer": "lamb"}), (signal.SIGINT, {"micro_batch_size": 2})],
)
def test_a_signal_saves_and_the_same_command_resumes(command, stop_at, tmp_path, number, options):
    main(command("whole", eval_every=2, **options))
    stop_at(command(eval_every=2, **options), 4, number)
    assert saved_steps(tmp_path / "run") == [3, 4]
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


def test_the_tuning_goes_from_checkpoint_to_checkpoint(command, stop_at, after_step, tmp_path):
    after_step(1, lambda engine: engine.tuning.update(graph_tokens=12_345))
    stop_at(command(), 2)
    main(command())
    assert checkpoint.read_state(tmp_path / "run/checkpoints/step-000000008").tuning["graph_tokens"] == 12_345


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("mean.safetensors", lambda path: os.truncate(path, 1000)),
        ("model/model.safetensors", zero_the_middle),
        ("state.json", lambda path: swap(path, b'"step": 8', b'"step": 5')),
        ("state.json", lambda path: swap(path, b'"updates": 8', b'"updates": 1')),
        ("state.json", lambda path: swap(path, b'"seal"', b'"sea_"')),
        ("state.json", lambda path: path.write_text("[]")),
    ],
)
def test_damage_costs_only_the_newest_checkpoint(command, unfinished, whole, capsys, name, harm):
    harm(unfinished / "checkpoints/step-000000008" / name)
    main(command())
    assert f"({name} is damaged): going back to step-000000006" in capsys.readouterr().err
    assert_same_run(unfinished, whole)


def test_with_no_whole_checkpoint_nothing_is_lost(command, unfinished, refusal):
    for path in unfinished.glob("checkpoints/*/variance.safetensors"):
        path.unlink()
    before = contents(unfinished)
    assert "(variance.safetensors is missing) and no older one can" in refusal(command())
    assert contents(unfinished) == before


def test_the_first_format_resumes_and_its_step_is_checked(command, unfinished, whole, capsys):
    as_released(unfinished)
    swap(unfinished / "checkpoints/step-000000008/state.json", b'"step": 8', b'"step": 5')
    main(command())
    assert "resuming after step 6" in capsys.readouterr().err
    assert_same_run(unfinished, whole)


def test_the_second_format_resumes(command, unfinished, whole):
    def as_version_2(stored):
        del stored["first_loss"]
        stored["format_version"] = 2
        stored["seal"] = checkpoint.seal(stored)

    shutil.rmtree(unfinished / "checkpoints/step-000000008")
    edit(unfinished / "checkpoints/step-000000006/state.json", as_version_2)
    main(command())
    assert_same_run(unfinished, whole)
    ours, wanted = (checkpoint.read_state(run / "checkpoints/step-000000008") for run in (unfinished, whole))
    assert ours == wanted and not list(unfinished.glob("checkpoints/damaged-*"))


def test_damaged_logs_stop_nothing(command, unfinished, whole):
    shutil.rmtree(unfinished / "checkpoints/step-000000008")
    swap(unfinished / "metrics.jsonl", b'{"step": 2', b'{"stop": 2')
    (unfinished / "heldout.jsonl").write_bytes(b'[]\n{"step": "x"}\n\xff\0\0')
    main(command())
    steps = [json.loads(line).get("step") for line in (unfinished / "metrics.jsonl").read_text().splitlines()]
    assert steps == [1, None, 3, 4, 5, 6, 7, 8] and weights(unfinished) == weights(whole)


@pytest.mark.parametrize(
    ("name", "harm", "released"),
    [
        ("model/model.safetensors", lambda path: os.truncate(path, 1000), False),
        ("model/model.safetensors", zero_the_middle, True),
        ("model/tokenizer.json", zero_the_middle, True),
        ("model/config.json", os.unlink, False),
        ("results.json", lambda path: swap(path, b": 5.", b": 1."), False),
    ],
)
def test_a_finished_runs_damaged_file_is_made_again(command, finished, whole, capsys, name, harm, released):
    if released:
        as_released(finished)
    harm(finished / name)
    main(command())
    assert f"was finished, but its {name} is" in capsys.readouterr().err
    assert (finished / name).read_bytes() == (whole / name).read_bytes()
    assert (finished / "damaged-model").exists() == name.startswith("model")
    assert_same_run(finished, whole)


@pytest.mark.parametrize("released", [False, True])
def test_a_finished_run_needs_no_checkpoint_until_it_is_damaged(
    command, finished, refusal, capsys, monkeypatch, released
):
    monkeypatch.setattr(Engine, "step", None)
    if released:
        as_released(finished)
    shutil.rmtree(finished / "checkpoints")
    (finished / "model/README.md").write_text("A model card")
    before = contents(finished)
    main(command())
    assert json.loads(capsys.readouterr().out) == json.loads((finished / "results.json").read_text())
    assert contents(finished) == before
    os.truncate(finished / "model/model.safetensors", 9000)
    assert "model.safetensors is damaged, and no checkpoint is left" in refusal(command())


def test_changes_that_would_spoil_a_run_are_refused_and_others_are_not(command, stop_at, refusal, corpus, tmp_path):
    main(command("whole", dropout=0))
    stop_at(command(dropout=0), 4)
    assert "--batch_size was 6, not 8; --lr was 0.001, not 0.002" in refusal(command(dropout=0, lr=2e-3, batch_size=8))
    assert "--steps was 8, not 7" in refusal(command(dropout=0, steps=7))
    assert "--data has other contents" in refusal([*command(dropout=0), "--data", str(corpus), str(corpus)])
    moved = shutil.copytree(corpus, tmp_path / "moved")
    main(command(dropout=0, data=moved, zero=1, micro_batch_size=2))
    ours, whole = (torch.tensor(logged(tmp_path / name)) for name in ("run", "whole"))
    torch.testing.assert_close(ours, whole, rtol=1e-5, atol=0)


@pytest.mark.parametrize("changed", ["folder", "tokenizer"])
def test_the_model_may_move_but_not_change(finetune, stop_at, refusal, start, tmp_path, changed):
    model = shutil.copytree(start, tmp_path / "model")
    stop_at(finetune(steps=2, model=model), 1)
    if changed == "folder":
        zero_the_middle(model / "model.safetensors")
    else:
        edit(model / "tokenizer.json", lambda stored: (x := stored["model"]["vocab"]).update(a=x["b"], b=x["a"]))
    assert f"--model's {changed} has other contents" in refusal(finetune(steps=2, model=model))
    main(finetune(steps=2, model=start))


def test_a_setting_that_run_json_lacks_has_the_value_that_the_run_had(command, unfinished, refusal):
    as_released(unfinished)
    edit(unfinished / "run.json", lambda stored: stored["settings"].pop("mask_rate"))
    assert "--mask_rate was 0.15, not 0.4" in refusal(command(mask_rate=0.4))
    assert "--schedule was linear, not wsd" in refusal(command(schedule="wsd"))
    edit(unfinished / "run.json", lambda stored: stored["settings"].pop("lr"))
    assert "--lr was not recorded" in refusal(command())


@pytest.mark.parametrize("kind", [PretrainSettings, FinetuneSettings])
def test_every_setting_says_what_it_was_before_it_existed(kind):
    names = {field.name for field in dataclasses.fields(kind)}
    in_every_record = {"model", "data", "task", "train", "dev", "steps", "batch_size", "lr", "seq_len"}
    unlisted = names - settings.FREE_ON_RESUME - in_every_record - settings.FIRST_VALUES.keys()
    assert not unlisted, "add them to FIRST_VALUES or FREE_ON_RESUME in runs/settings.py"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("notes.draft", "mine", "holds other files"),
        ("run.json", '{"tool": "other"}', "is not fastbert's"),
        ("run.json", '{"format_version": 1, "settings": {}, "contents": {}}', "is not fastbert's"),
        ("run.json", "[1]", "is not fastbert's"),
        ("run.json", "\0\0", "is damaged"),
    ],
)
def test_a_folder_of_other_files_is_never_written_to(command, refusal, tmp_path, name, text, cause):
    (run := tmp_path / "run").mkdir()
    (run / name).write_text(text)
    assert cause in refusal(command())
    assert [(path.name, path.read_text()) for path in run.iterdir()] == [(name, text)]


def test_a_second_job_is_refused(command, finished, refusal):
    with lock(finished / ".lock", "held"):
        assert "is in use by another job" in refusal(command())


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-000000008/state.json"])
def test_a_newer_format_is_refused_and_kept(command, unfinished, refusal, name):
    edit(unfinished / name, lambda stored: stored.update(format_version=99))
    before = contents(unfinished)
    assert "format version 99: upgrade fastbert" in refusal(command()) and contents(unfinished) == before


def test_a_run_that_took_a_placeholder_for_a_class_is_told_how_to_go_on(finetune, stop_at, refusal, tmp_path):
    with (tmp_path / "labelled.csv").open("a") as data:
        data.write("\nthe line,NA")
    main([*finetune("whole", steps=3), "--no_label", ""])
    stop_at([*finetune(steps=3), "--no_label", ""], 1)
    # As the first release recorded it.
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    del record["settings"]["no_label"], record["settings"]["label_names"]
    path.write_text(json.dumps(record))
    advice = refusal(finetune(steps=3)).split("add ")[1]
    assert refusal([*finetune(steps=3), "--no_label", "", "--label_names", "value", "class", "NA"]).endswith(advice)
    main([*finetune(steps=3), *shlex.split(advice)])
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
