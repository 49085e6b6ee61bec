"""The form of `predict`'s answers, and what it costs to decode them."""

import json
import tracemalloc

import numpy as np
import pytest
import torch

from tests.finetuning import predict, start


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
