"""`finetune` and `evaluate` on labelled data."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fastbert.settings import FinetuneSettings
from fastbert.tasks.setup import OBJECTIVES
from tests.finetuning import arguments, evaluate, finetune, refused, start

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize("task", OBJECTIVES)
def test_learns_and_the_saved_model_scores_the_same(tuned, task):
    done = tuned(task)
    *scores, loss = done.results.values()
    assert min(scores) > 0.9 and list(done.results)[-1] == "loss" and 0 < loss < 1
    assert json.loads((done.model.parent / "results.json").read_text()) == done.results
    assert evaluate(model=done.model, data=done.dev, micro_batch_size=5) == pytest.approx(done.results)


def test_scores_are_the_same_on_one_and_three_ranks(tuned, tmp_path):
    # One step leaves many answers wrong, so an example scored twice or never would show.
    tag, qa = (tuned(task).flags | {"steps": 1, "seq_len": 16, "output": tmp_path / task} for task in ("tag", "qa"))
    alone = [finetune(**flags) for flags in (tag, qa)]
    training = arguments("finetune", **tag | {"output": tmp_path / "three", "zero": 3})
    scoring = arguments("evaluate", model=qa["output"] / "model", data=qa["dev"])
    # A run in the parent imports all that the forked ranks need.
    first = arguments("finetune", **tag | {"output": tmp_path / "one", "zero": 2})
    jobs = [[first], [(command, [(3, None, 0)]) for command in (training, scoring)]]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-u", "-m", "tests.train.forking", json.dumps(jobs)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [[[0, 0, 0]]] * 2, done.stderr[-4000:]
    printed = list(map(json.loads, re.findall(r'{"(?:f1|exact_match)".*}', done.stderr)))
    assert printed == [pytest.approx(scores, abs=1e-4) for scores in alone]
    assert max(min(scores.values()) for scores in alone) < 0.9


def test_resumes_to_the_same_weights_but_not_from_other_inputs(tuned, bert, tmp_path):
    train, model = Path(shutil.copy(tuned("classify").dev, tmp_path)), shutil.copytree(bert, tmp_path / "start")
    flags = tuned("classify").flags | {"train": train, "model": model, "output": tmp_path / "run"}
    flags |= {"save_every": 7, "dropout": 0.1}
    finetune(**flags)
    weights = (tmp_path / "run/model/model.safetensors").read_bytes()
    for folder in (tmp_path / "run/model", max((tmp_path / "run/checkpoints").iterdir())):
        shutil.rmtree(folder)
    finetune(**flags)
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == weights
    tensors = load_file(model / "model.safetensors")
    tensors["bert.pooler.dense.bias"] += 1
    save_file(tensors, tmp_path / "other")
    for path, change, cause in [
        (train, lambda text: text + b"cat\tdog\tGood\n", "--train has other"),
        (model / "model.safetensors", lambda _: (tmp_path / "other").read_bytes(), "--model's folder has other"),
        (model / "config.json", lambda text: text.replace(b"1e-12", b"1e-05"), "--model's folder has other"),
        (model / "tokenizer.json", lambda text: text.replace(b'"cat"', b'"cow"'), "--model's tokenizer has other"),
    ]:
        before = path.read_bytes()
        path.write_bytes(change(before))
        with refused(cause):
            finetune(**flags)
        path.write_bytes(before)


@pytest.mark.parametrize(
    ("task", "wanted"), [("classify", (32, 2e-5, 128)), ("choice", (16, 2e-5, 128)), ("qa", (32, 5e-5, 384))]
)
def test_defaults_are_the_papers(task, wanted):
    settings = FinetuneSettings(task=task, model="m", train="t", dev="d", output="o")
    assert (settings.batch_size, settings.lr, settings.seq_len, settings.epochs) == (*wanted, 3)


def test_unseen_labels_cut_texts_and_unknown_tokens_are_reported(tuned, save, caplog):
    long = "zebra " * 70
    rows = f"sentence1,sentence2,label\nthe good cat,dog,GOOD\nbad,dog,Ugly\nthe bad cat,{long},\ngood,{long},x\n"
    assert evaluate(model=tuned("classify").model, data=save("dev.csv", rows))["accuracy"] == pytest.approx(1 / 3)
    assert "label 'Ugly', never seen in training, counted as wrong: 1 (first at line 3)" in caplog.text
    assert "no label, left out: 1 (first at line 4)" in caplog.text
    assert "cut short at --seq_len 64: 1 (first at line 5)" in caplog.text
    assert "90% of the tokens of" in caplog.text


def test_dev_rows_that_are_in_train_are_counted_and_so_are_unknown_tokens(bert, tmp_path, caplog):
    train = {"text": ["the cat", "a zebra", "a bird"], "label": ["x", "y", "y"]}
    dev = {"text": ["the dog", "a bird", "the cat "], "label": ["x", "y", "y"]}
    finetune(task="classify", model=bert, train=train, dev=dev, output=tmp_path / "run", steps=1, seq_len=8)
    assert "--dev: rows that are also in --train, which flatter the scores: 2 (first at index 1)" in caplog.text
    assert "17% of the tokens of --train" in caplog.text and "tokens of --dev" not in caplog.text
    assert "zebra" not in (tmp_path / "run/run.json").read_text()


def test_a_head_goes_on_only_for_its_own_labels_in_its_own_order(tuned, save, tmp_path):
    folder = shutil.copytree(tuned("classify").model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    assert config["id2label"] == {"0": "Bad", "1": "Good", "2": "Paris"}
    labels = {"id2label": dict(enumerate("cab")), "label2id": {"c": 0, "a": 1, "b": 2}}
    (folder / "config.json").write_text(json.dumps(config | labels))
    head = load_file(folder / "model.safetensors")["classifier.weight"]
    for names, kept, order in [("abc", True, "cab"), ("xyz", False, "xyz"), ("ab", True, "cab"), ("ax", False, "ax")]:
        path = save("t.csv", "text,label\n" + "".join(f"the cat,{name}\n" for name in names))
        model, _ = start("classify", folder, path)
        assert (torch.equal(model.classifier.weight, head), "".join(model.config.id2label.values())) == (kept, order)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train": "absent.tsv"}, "absent.tsv: no such file"),
        ({"seq_len": 65}, "beyond the 64 positions"),
        ({"seq_len": 3}, "--seq_len must be at least 8"),
        ({"epochs": 0}, "--epochs must be above 0"),
        ({"label": "mood"}, "no column named 'mood'"),
        ({"encoding": "klingon"}, "--encoding klingon"),
        ({"task": "regress"}, "holds no examples that can be used; rows whose label is no number"),
        ({"task": "qa"}, "expected 'question' and 'context'"),
    ],
)
def test_bad_input_starts_no_run(tuned, tmp_path, changes, cause):
    with refused(cause):
        finetune(**tuned("classify").flags | {"output": tmp_path / "run"} | changes)
    assert not (tmp_path / "run").exists()


def test_evaluate_refuses_what_it_cannot_score(tuned, bert):
    done = tuned("classify")
    with refused("training read 'sentence1' and 'sentence2'"):
        evaluate(model=done.model, data=[{"text": "the cat", "label": "Good"}])
    with refused("is not fine-tuned"):
        evaluate(model=bert, data=done.dev)
    with refused("none of the model's labels"):
        evaluate(model=done.model, data=[{"text_a": "the cat", "text_b": "a dog", "label": "yes"}])


def test_evaluate_knows_the_file_that_a_tenth_was_held_out_of(tuned, tmp_path, caplog):
    flags = tuned("classify").flags | {"dev": None, "steps": 2, "output": tmp_path / "run"}
    results, same = finetune(**flags), {"model": tmp_path / "run/model", "data": flags["train"]}
    assert evaluate(**same, split="heldout", output=tmp_path / "again") == results and "trained on" not in caplog.text
    assert (tmp_path / "again/mistakes.csv").read_text().count("\n") > 1
    assert (tmp_path / "again/classes.csv").read_text() == (tmp_path / "run/classes.csv").read_text()
    assert evaluate(**same) != results and "which flatters the scores" in caplog.text
    with refused("is a run's folder"):
        evaluate(**same, output=tmp_path / "run")
