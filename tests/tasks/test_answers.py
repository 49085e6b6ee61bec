"""The form of `predict`'s answers, and what it costs to decode them."""

import json
import tracemalloc

import numpy as np
import pytest
import torch

from tests.finetuning import finetune, predict, start


def test_a_json_output_is_one_value(tuned, tmp_path):
    model, texts = tuned("regress").model, ["the good cat", "北京"]
    answers = predict(model=model, data=texts, output=tmp_path / "a.JSON")
    assert json.loads((tmp_path / "a.JSON").read_text("utf-8")) == answers and len(answers) == 2


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_scoring_many_classes_takes_memory_in_proportion_to_their_logits(bert, task):
    count = 500
    _, training = start(task, bert, [{"text": "cat", "label": f"c{n}"} for n in range(count)])
    logits = torch.randn(count, count, generator=torch.Generator().manual_seed(0)) - 2
    tracemalloc.start()
    try:
        mistakes = len(training.review([(np.arange(count), logits)]).mistakes)
        answers = sum(1 for _ in training.objective.answers(training.examples, logits))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert mistakes > count - 10 and answers == count and peak < 2 * logits.nbytes


@pytest.mark.parametrize(
    ("task", "key", "given"),
    [
        ("classify", "label", [np.int64(3), np.int64(-7)]),
        ("classify", "label", [True, False]),
        ("classify", "label", ["0", "1"]),
        ("multilabel", "labels", [[2], [2, 5]]),
        ("tag", "tags", [[4], [9]]),
    ],
)
def test_labels_come_back_as_they_went_in(bert, tmp_path, task, key, given):
    rows = [{"tokens": ["cat"], key: x} if task == "tag" else {"text": "cat", key: x} for x in given]
    finetune(task=task, model=bert, train=rows, dev="none", output=tmp_path / "run", steps=1, seq_len=8)
    [answer] = predict(model=tmp_path / "run/model", data=["cat"], output=tmp_path / "a.jsonl")
    wanted = {(type(x), x) for x in np.hstack(given).tolist()}
    found = answer[key] if isinstance(answer[key], list) else [answer[key]]
    assert {(type(x), x) for x in found} <= wanted and (found or task == "multilabel")
    assert task == "tag" or {(type(x), x) for x in answer["scores"]} == wanted
    written = json.loads((tmp_path / "a.jsonl").read_text())
    assert task != "classify" or written["label"] in written["scores"]
