"""Training longer: extending a wsd run, and continuing any run in a new folder."""

import json
import shlex
import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from fastbert.cli import main
from fastbert.runs import checkpoint
from fastbert.train.settings import TrainSettings
from tests.runs.test_resume import as_released, contents, edit
from tests.train.conftest import assert_same_run, logged, saved_steps, weights

pytestmark = pytest.mark.usefixtures("no_pictures")
# A rate that stays at 1e-3.
LEVEL = {"lr": 1e-3, "final_lr": 1e-3, "warmup_steps": 0}


def printed_command(message):
    program, *arguments = shlex.split(message.partition("comes next: ")[2])
    assert program == "fastbert"
    return arguments


def test_wsd_rises_holds_and_decays():
    settings = TrainSettings(output="", lr=6, final_lr=3, schedule="wsd", decay_share=0.1)
    rates = [settings.learning_rate(step, 30) for step in range(1, 31)]
    assert rates == pytest.approx([2, 4, *[6] * 26, 5, 4]) and settings.decay_start(30) == 27
    assert TrainSettings(output="", schedule="wsd", decay_share=1).decay_start(30) == 3


def test_an_extended_wsd_run_is_the_longer_run(command, stop_at, tmp_path):
    run, options = tmp_path / "run", {"schedule": "wsd", "keep_checkpoints": 1, "save_every": 4, "eval_every": 7}
    main(command("whole", steps=24, warmup_steps=1, **options))
    main(command(steps=10, **options))
    short = weights(run)
    assert saved_steps(run) == [7, 10]
    stop_at(command(steps=20, **options), 2)
    assert saved_steps(run) == [9] and weights(run) == short and not (run / "results.json").exists()
    stop_at(command(steps=20, **options), 8)
    assert saved_steps(run) == [14, 17]
    main(command(steps=24, **options))
    assert_same_run(run, tmp_path / "whole")


def test_more_epochs_extend_a_wsd_run(finetune, tmp_path):
    for output, epochs in (("whole", 3), ("run", 2), ("run", 3)):
        main(finetune(output, epochs=epochs, schedule="wsd", warmup_steps=2))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_wsd_run_that_lost_its_stable_checkpoint_is_left_whole(command, refusal, tmp_path):
    main(command(schedule="wsd", steps=4))
    shutil.rmtree(tmp_path / "run/checkpoints/step-000000002")
    before = contents(tmp_path / "run")
    assert "--steps 5" in refusal(command(schedule="wsd", steps=9)) and contents(tmp_path / "run") == before


@pytest.mark.parametrize("kind", ["steps", "epochs"])
def test_the_printed_command_goes_on_through_the_data_and_the_dropout(
    command, finetune, refusal, stop_at, tmp_path, kind
):
    arguments, short, long = (command, 4, 12) if kind == "steps" else (finetune, 1, 3)
    main(arguments("whole", **LEVEL, **{kind: long}))
    main(arguments("it's a run", **LEVEL, **{kind: short}))
    before = contents(tmp_path / "it's a run")
    second = printed_command(refusal(arguments("it's a run", **LEVEL, **{kind: long})))
    stop_at(second, 3)
    # A third run, after a second that did not finish.
    main([*printed_command(refusal([*second, "--steps=9"])), "--steps=5"])
    main(second)
    for name, first in (("it's a run-2", 4), ("it's a run-2-2", 7)):
        assert logged(tmp_path / name, ["loss"]) == logged(tmp_path / "whole", ["loss"])[first:]
        assert weights(tmp_path / name) == weights(tmp_path / "whole")
    assert contents(tmp_path / "it's a run") == before


def test_a_model_alone_knows_where_its_data_goes_on(command, whole, corpus, tmp_path):
    copied = shutil.copytree(whole / "checkpoints/step-000000006/model", tmp_path / "copied")
    main(command(model=copied, steps=1))
    assert logged(tmp_path / "run", ["loss"]) == logged(whole, ["loss"])[6:7]
    main(command("wider", model=copied, steps=1, batch_size=16))
    progress = json.loads((tmp_path / "wider/model/config.json").read_text())["fastbert_progress"]
    assert (progress["steps"], progress["examples"]) == (7, 64)


def test_other_data_starts_at_its_beginning(finetune, whole, tmp_path):
    main(finetune(model=whole / "model", steps=1))
    assert checkpoint.read_state(tmp_path / "run/checkpoints/step-000000001").examples_before == 0


def test_a_run_in_the_first_format_is_continued_too(command, finished, whole, tmp_path):
    as_released(finished)
    source = finished / "checkpoints/step-000000006"
    model = shutil.copytree(source / "model", tmp_path / "model")
    edit(model / "config.json", lambda config: config.pop("fastbert_progress"))
    main(command("next", model=model, optimizer_from=source, steps=1))
    assert logged(tmp_path / "next", ["loss"]) == logged(whole, ["loss"])[6:7]


def test_a_model_goes_on_at_a_greater_length_from_its_repeated_positions(command, start, tmp_path):
    main(command(seq_len=150, steps=1, lr=1e-9))
    before, after = (AutoModel.from_pretrained(folder) for folder in (start, tmp_path / "run/model"))
    table = before.embeddings.position_embeddings.weight
    torch.testing.assert_close(after.embeddings.position_embeddings.weight, table.repeat(3, 1)[:150])
    assert after(torch.ones(1, 150, dtype=torch.long)).last_hidden_state.isfinite().all()
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model").model_max_length == 150
