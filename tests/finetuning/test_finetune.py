"""`finetune` and `evaluate`, as a user runs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastbert.cli import parse
from fastbert.commands.finetune import Settings
from fastbert.tasks.finetuning.setup import TASKS
from tests.finetuning.conftest import arguments, model_and_examples, run


@pytest.mark.parametrize("task", TASKS)
def test_learns_and_the_saved_model_scores_the_same(tuned, task):
    done = tuned(task)
    assert min(done.results.values()) > 0.9
    assert json.loads((done.model.parent / "results.json").read_text()) == done.results
    assert run("evaluate", model=done.model, data=done.dev, micro_batch_size=5) == pytest.approx(done.results)


def test_scores_are_the_same_on_one_two_and_three_ranks(tuned, tmp_path):
    # One step leaves many answers wrong, so an example scored twice or never would show.
    weak = [
        tuned(task).flags | {"steps": 1, "seq_len": 16, "output": tmp_path / task} for task in ("regress", "tag", "qa")
    ]
    alone = [run("finetune", **flags) for flags in weak]
    scoring = [arguments("evaluate", model=flags["output"] / "model", data=flags["dev"]) for flags in weak]
    jobs = [(ranks, command) for ranks in (2, 3) for command in scoring]
    jobs.append((3, arguments("finetune", **weak[1] | {"output": tmp_path / "three", "zero": 3})))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-u", "-m", "tests.finetuning.ranks", json.dumps(jobs)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    printed = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert printed == [pytest.approx(scores, abs=1e-4) for scores in [*alone, *alone, alone[1]]]
    assert max(min(scores.values()) for scores in alone) < 0.9


def test_resumes_to_the_same_weights_but_not_on_other_data(tuned, tmp_path, refusal):
    train = Path(shutil.copy(tuned("classify").dev, tmp_path))
    flags = tuned("classify").flags | {"train": train, "output": tmp_path / "run", "save_every": 7, "dropout": 0.1}
    run("finetune", **flags)
    weights = (tmp_path / "run/model/model.safetensors").read_bytes()
    for folder in (tmp_path / "run/model", max((tmp_path / "run/checkpoints").iterdir())):
        shutil.rmtree(folder)
    run("finetune", **flags)
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == weights
    train.write_text(train.read_text() + "cat\tdog\tGood\n")
    assert "--train has other contents" in refusal(arguments("finetune", **flags))


@pytest.mark.parametrize(
    ("task", "wanted"), [("classify", (32, 2e-5, 128)), ("choice", (16, 2e-5, 128)), ("qa", (32, 5e-5, 384))]
)
def test_defaults_are_the_papers(task, wanted):
    settings = parse(Settings, "", arguments("", task=task, model="m", train="t", dev="d", output="o")[1:])
    assert (settings.batch_size, settings.lr, settings.seq_len, settings.epochs) == (*wanted, 3)


def test_unseen_labels_and_cut_texts_are_reported(tuned, save, capsys):
    long = "dog " * 70
    rows = f"sentence1,sentence2,label\nthe good cat,dog,GOOD\nbad,dog,Ugly\nthe bad cat,{long},\ngood,{long},x\n"
    scores = run("evaluate", model=tuned("classify").model, data=save("dev.csv", rows))
    assert scores["accuracy"] == pytest.approx(1 / 3)
    said = capsys.readouterr().err
    assert "label 'Ugly', never seen in training, counted as wrong: 1 (first at line 3)" in said
    assert (
        "no label, left out: 1 (first at line 4)" in said and "cut short at --seq_len 64: 1 (first at line 5)" in said
    )


def test_a_head_goes_on_only_for_its_own_labels_in_its_own_order(tuned, save, tmp_path):
    folder = shutil.copytree(tuned("classify").model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    assert config["id2label"] == {"0": "Bad", "1": "Good", "2": "Paris"}
    labels = {"id2label": dict(enumerate("cab")), "label2id": {"c": 0, "a": 1, "b": 2}}
    (folder / "config.json").write_text(json.dumps(config | labels))
    head = load_file(folder / "model.safetensors")["classifier.weight"]
    for names, kept, order in [("abc", True, "cab"), ("xyz", False, "xyz"), ("ab", False, "ab")]:
        path = save("t.csv", "text,label\n" + "".join(f"the cat,{name}\n" for name in names))
        model, _ = model_and_examples("classify", folder, path)
        assert (torch.equal(model.classifier.weight, head), "".join(model.config.id2label.values())) == (kept, order)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train": "absent.tsv"}, "absent.tsv: no such file"),
        ({"seq_len": 65}, "beyond the 64 positions"),
        ({"seq_len": 3}, "--seq_len must be at least 8"),
        ({"epochs": 0}, "--epochs must be above 0"),
        ({"label": "mood"}, "no column is named 'mood'"),
        ({"encoding": "klingon"}, "--encoding klingon"),
        ({"task": "regress"}, "holds no examples that can be used; rows whose label is no number"),
        ({"task": "qa"}, "expected 'question' and 'context'"),
    ],
)
def test_bad_input_starts_no_run(tuned, tmp_path, refusal, changes, cause):
    assert cause in refusal(arguments("finetune", **tuned("classify").flags | {"output": tmp_path / "run"} | changes))
    assert not (tmp_path / "run").exists()


def test_evaluate_refuses_what_it_cannot_score(tuned, bert, save, refusal):
    done, other = tuned("classify"), save("t.csv", "text_a,text_b,label\nthe cat,a dog,yes\n")
    single = save("single.csv", "text,label\nthe cat,Good\n")
    assert "training read 'sentence1' and 'sentence2'" in refusal(arguments("evaluate", model=done.model, data=single))
    assert "is not fine-tuned" in refusal(arguments("evaluate", model=bert, data=done.dev))
    assert "none of the model's labels" in refusal(arguments("evaluate", model=done.model, data=other))


def test_numbered_labels_are_the_models_in_order(tuned, save, capsys):
    path = save("t.csv", "text_a,text_b,label\nthe bad cat,dog,0\na good cat,dog,1\nin paris,dog,1\n")
    assert run("evaluate", model=tuned("classify").model, data=path)["accuracy"] == pytest.approx(2 / 3)
    assert "taken to be the model's ['Bad', 'Good', 'Paris']" in capsys.readouterr().err
