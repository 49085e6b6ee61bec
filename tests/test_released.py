"""What each release stored still opens, and gives the values that it gave then."""

import json
import shutil

import pytest

import fastbert
from fastbert.cli import main
from tests.train.conftest import no_pictures  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_pictures")
RELEASES = ["5bd6e9b", "26c4382"]


@pytest.fixture(params=RELEASES)
def expected(request, shared_data, tmp_path, monkeypatch):
    """Runs the test in a writable copy of the release's folder."""
    folder = shutil.copytree(shared_data.parent / "released" / request.param, tmp_path / "copy")
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o700)
    monkeypatch.chdir(folder)
    return json.loads((folder / "expected.json").read_text())


def test_a_corpus_gives_the_same_examples(expected, capsys):
    main(["sample", "--data=corpus", "--count=4", "--seq_len=32", "--json=true"])
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected["examples"]


def test_an_unfinished_run_goes_on(expected, tmp_path):
    flags = {"data": "corpus", "seq_len": 32, "precision": "fp32"}
    assert fastbert.evaluate(**flags, model="run/checkpoints/step-000000020/model", count=1)["split"] == "heldout"
    flags |= {"steps": 40, "batch_size": 8, "lr": 1e-3, "dropout": 0, "save_every": 20, "log_every": 1}
    # Only a run that resumes leaves this line.
    metrics = tmp_path / "copy/run/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('{"step": 1,', '{"step": 1, "kept": true,'))
    results = fastbert.pretrain(**flags, model="start", output="run")
    lines = list(map(json.loads, metrics.read_text().splitlines()))
    assert lines[0]["kept"] and [line["loss"] for line in lines[20:]] == pytest.approx(expected["losses"], abs=1e-4)
    assert results == pytest.approx(expected["results"], abs=1e-4)


def test_a_classifier_gives_the_same_answers(expected):
    answers = fastbert.predict(model="classifier", data="labelled.csv", precision="fp32")
    assert [answer["scores"]["up"] for answer in answers[:8]] == pytest.approx(expected["scores"], abs=1e-5)


@pytest.mark.parametrize("expected", RELEASES[1:], indirect=True)
def test_unfinished_fine_tuning_goes_on_with_its_split_and_its_best(expected, tmp_path):
    run, data = tmp_path / "copy/tuning", {"text": "body", "label": "kind", "precision": "fp32"}
    flags = {"task": "classify", "train": "labelled.csv", "seq_len": 32, "batch_size": 8, "lr": 2e-3, "dropout": 0}
    scored = {"data": "labelled.csv", "split": "heldout", **data}
    assert fastbert.evaluate(model=run / "best", **scored)["accuracy"] == 0.6
    every = {"save_every": 20, "eval_every": 10, "log_every": 1}
    results = fastbert.finetune(model="start", output=run, steps=40, **flags, **data, **every)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert [line["loss"] for line in lines[20:]] == pytest.approx(expected["tuning_losses"], abs=1e-4)
    assert not (run / "damaged-best").exists() and (run / "best-review/mistakes.csv").exists()
    assert fastbert.evaluate(model=run / "model", **scored) == pytest.approx(results)
    # A run from its model is scored on the same rows.
    again = fastbert.finetune(model=run / "model", output="again", steps=1, **flags | {"lr": 1e-12}, **data)
    assert again == pytest.approx(results)


def test_a_model_whose_split_is_not_known_is_not_scored_as_held_out(expected):
    with pytest.raises(fastbert.InputError, match="not known to have held out any of"):
        fastbert.evaluate(model="classifier", data="labelled.csv", split="heldout")
