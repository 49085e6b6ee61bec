"""What a model has seen is never scored as held out, and the held-out loss is the one that training lowers."""

import json
import math
import random

import numpy as np
import pandas as pd
import pytest

from fastbert.tasks import setup
from tests import labelled_files as files
from tests.finetuning import evaluate, finetune, predict, refused, source_of, start

pytestmark = pytest.mark.usefixtures("no_pictures")


def coin_flips(count, seed=0):
    draw = random.Random(seed)
    return [{"text": " ".join(draw.choices(files.WORDS, k=9)), "label": draw.choice("xy")} for _ in range(count)]


@pytest.fixture
def tune(bert, tmp_path):
    def run(output, rows, model=bert, **flags):
        flags = {"task": "classify", "seq_len": 16, "steps": 1} | flags
        finetune(model=model, train=rows, output=tmp_path / output, **flags)
        return tmp_path / output / "model"

    return run


def heldout_texts(model, rows):
    objective = setup.load_trained(str(model), setup.loading.load_config(str(model)), None, data := source_of(rows))[1]
    return {record.texts[0] for record in setup.scoring_task(objective, data, split="heldout").examples.records}


@pytest.mark.parametrize("dev", ["none", coin_flips(4, seed=1)])
def test_a_model_that_saw_every_row_has_none_held_out(tune, tmp_path, caplog, dev):
    rows = coin_flips(400)
    first = tune("first", rows, dev=dev)
    second = tune("second", coin_flips(100, seed=2), first)
    assert not any(row["text"] in (second / "config.json").read_text() for row in rows)
    pd.DataFrame(rows[::-1]).to_csv(tmp_path / "reversed.csv", index=False)
    for model in (first, second):
        for data in (rows, tmp_path / "reversed.csv", rows[::2]):
            with refused("may have been trained on every row|not known to have held out"):
                evaluate(model=model, data=data, split="heldout")
        with refused("trained on every row of --train: give --dev FILE"):
            tune("again", rows, model)
    tune("other", coin_flips(9, seed=3), second, dev=rows[:99])
    assert "trained on rows of --dev, which flatters the scores" in caplog.text


def test_a_grown_file_holds_out_nothing_that_was_trained_on(tune):
    # A label's only row is trained on even if its key is of the tenth.
    rows = coin_flips(300) + [row | {"label": f"rare {n}"} for n, row in enumerate(coin_flips(40, seed=1))]
    grown = rows + [row | {"label": old["label"]} for row, old in zip(coin_flips(340, seed=2), rows, strict=True)]
    first = tune("first", rows)
    trained = {row["text"] for row in rows} - heldout_texts(first, rows)
    for model in (first, tune("second", grown, first)):
        assert len(found := heldout_texts(model, grown)) > 45 and found.isdisjoint(trained)
    assert not heldout_texts(tune("fresh", grown), grown).isdisjoint(trained)


def test_a_classifier_is_scored_on_new_queries(tune):
    texts = [row["text"] for row in coin_flips(240)]
    rows = [{"query": texts[n // 4], "passage": text, "label": n % 2} for n, text in enumerate(texts)]
    model = tune("run", rows, lr=1e-9)
    queries = heldout_texts(model, rows)
    wanted = evaluate(model=model, data=[row for row in rows if row["query"] in queries])
    assert json.loads((model.parent / "results.json").read_text()) == pytest.approx(wanted) and len(queries) > 1


@pytest.mark.parametrize(("task", "stride"), [*((task, None) for task in setup.OBJECTIVES), ("classify", 3)])
def test_the_heldout_loss_is_the_training_loss(bert, tmp_path, task, stride):
    data = files.write(tmp_path, task, 300 if task == "classify" else 20)
    model, training = start(task, bert, data, seq_len=12 if stride else 64, stride=stride)
    batch, dev = training.batch(np.arange(training.count)), setup.dev_task(training, source_of(data))
    parts = np.array_split(np.arange(dev.count)[::-1], 3)
    scores = dev.metrics([(part, dev.outputs(model.eval(), dev.batch(part)).detach()) for part in parts])
    assert list(scores)[-1] == "loss" and (dev.count > training.count) == bool(stride)
    assert scores["loss"] == pytest.approx(training.loss_sums(model, batch).item() / batch.counts[0], rel=1e-5)


def test_a_label_that_the_model_lacks_costs_much_but_not_everything(tune):
    model, rows = tune("run", coin_flips(9)), [{"text": "the cat", "label": label} for label in "xz"]
    known = -math.log(predict(model=model, data=rows)[0]["scores"]["x"])
    assert evaluate(model=model, data=rows)["loss"] == pytest.approx((known + 16.7) / 2, abs=0.3)
