"""One file, several labels, reviews, heads that go on, entities in raw text, and long texts."""

import csv
import json
import logging
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn import metrics as sklearn
from transformers import AutoTokenizer, BertForSequenceClassification, pipeline

from fastbert.cli import main
from fastbert.infer.review_files import confusion_figure
from fastbert.tasks.review import Review
from fastbert.tasks.setup import dev_task
from tests import labelled_files as files
from tests.finetuning import arguments, evaluate, finetune, predict, refused, source_of, start
from tests.train.conftest import logged

pytestmark = pytest.mark.usefixtures("no_pictures")


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def rows_of(**counts):
    return [{"text": "cat " * n + x, "label": x} for x, count in counts.items() for n in range(count)]


def test_one_file_is_enough_and_dev_none_trains_on_all(bert, tmp_path, caplog, capsys):
    flags = {"task": "classify", "model": bert, "seq_len": 64, "epochs": 1, "batch_size": 10}
    flags |= {"train": files.write(tmp_path, "classify", 50)}
    scores = finetune(**flags, output=tmp_path / "a")
    held = sum(int(row["count"]) for row in table(tmp_path / "a/classes.csv"))
    assert held in (4, 5, 6) and f"{held} of the 50 rows" in caplog.text
    assert finetune(**flags, output=tmp_path / "a") == scores
    with refused("--dev has other contents"):
        finetune(**flags, dev="none", output=tmp_path / "a")
    for _ in range(2):
        main(arguments("finetune", **flags, dev="none", output=tmp_path / "b"))
        printed = capsys.readouterr()
        assert printed.out == "{}\n" and (tmp_path / "b/model/model.safetensors").exists()
    assert "already finished" in printed.err


def test_multilabel_agrees_with_the_pipeline_and_scikit_learn(tuned, tmp_path):
    done, names, draw = tuned("multilabel"), ["bad", "good", "paris", "new"], random.Random(0)
    texts = [row["text"] for row in table(done.dev)]
    answers = predict(model=done.model, data=texts)
    assert [] in [answer["labels"] for answer in answers]
    theirs = pipeline("text-classification", str(done.model), top_k=None, device="cpu")(texts[:3])
    for answer, scores in zip(answers, theirs, strict=False):
        assert answer["scores"] == pytest.approx({x["label"]: x["score"] for x in scores}, abs=1e-5)
    gold = [draw.sample(names, draw.randint(0, 2)) for _ in texts]
    scores = evaluate(model=done.model, data={"text": texts, "labels": gold}, output=tmp_path)
    a, b = ([[name in x for name in names] for x in side] for side in (gold, [x["labels"] for x in answers]))
    wanted = {f"{mean}_f1": sklearn.f1_score(a, b, average=mean) for mean in ("micro", "macro")}
    assert scores.pop("loss") > 0
    assert scores == pytest.approx(wanted | {"accuracy": sklearn.accuracy_score(a, b)})
    found = [[float(row[x]) for row in table(tmp_path / "classes.csv")] for x in ("precision", "recall", "f1", "count")]
    np.testing.assert_allclose(found, sklearn.precision_recall_fscore_support(a, b, zero_division=0))
    assert len(table(tmp_path / "mistakes.csv")) == round((1 - scores["accuracy"]) * len(texts))


@pytest.mark.parametrize(
    ("counts", "positive"),
    [
        ({"fraud": 2, "ok": 8}, "fraud"),
        ({"ham": 8, "spam": 2}, "spam"),
        ({"0": 2, "1": 8}, "1"),
        ({"1": 8, "2": 2}, "2"),
        ({"No": 2, "Yes": 8}, "Yes"),
        ({"equivalent": 8, "not_equivalent": 2}, "equivalent"),
    ],
)
def test_f1_is_the_plain_yess_or_the_rarer_in_training(bert, counts, positive):
    _, training = start("classify", bert, rows_of(**counts))
    dev = dev_task(training, source_of(rows_of(**{name: 10 - count for name, count in counts.items()})))
    other = 1 - training.objective.label_names.index(positive)
    outputs = [(np.arange(10), F.one_hot(torch.full((10,), other), 2).float())]
    assert dev.metrics(outputs)["f1"] == 0 and dev.review(outputs).results == {"positive_class": positive}


def test_mistakes_hold_their_rows_and_no_formula(tuned, tmp_path, caplog):
    data = [{"id": n, "text_a": text, "text_b": "dog", "label": "Good"} for n, text in enumerate(["good", "=bad"])]
    evaluate(model=tuned("classify").model, data=[*data, data[0] | {"label": "@new"}], output=tmp_path / "new")
    found = {tuple(row[x] for x in ("id", "where", "label", "text")) for row in table(tmp_path / "new/mistakes.csv")}
    assert found == {("1", "index 1", "Good", "'=bad"), ("0", "index 2", "'@new", "good")}
    assert "no example right of 1 of the classes: ['@new']" in caplog.text


def test_the_picture_draws_labels_as_text_or_says_that_it_cannot(tmp_path, caplog):
    names = [r"$\frac$ 5", "北京", "\U000f0fff"]
    figure = confusion_figure(Review(names, confusions=Counter(zip(names, names[::-1], strict=True))), tmp_path)
    figure.savefig(tmp_path / "picture.png", dpi=20)
    captions = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert captions in ([names[0], "#1", "#2"], [*names[:2], "#2"]) and "no installed font" in caplog.text


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_balanced_weights_are_torchs(bert, task):
    model, training = start(task, bert, rows_of(bad=2, good=6), balanced=True)
    batch, gold = training.batch(np.arange(8)), torch.tensor([0] * 2 + [1] * 6)
    logits = training.outputs(model, batch)
    if task == "classify":
        wanted = F.cross_entropy(logits, gold, torch.tensor([2, 2 / 3]))
    else:
        wanted = F.binary_cross_entropy_with_logits(
            logits, F.one_hot(gold).float(), pos_weight=torch.tensor([3, 1 / 3])
        )
    for each in (batch, training.batch(np.arange(8)).rounded_up(sequences=True)):
        assert training.loss_sums(model, each).item() / 8 == pytest.approx(wanted.item(), rel=1e-5)


def test_a_head_goes_on_for_some_of_its_labels_and_its_loss_is_said(tuned, caplog):
    folder = tuned("tag").model
    model, _ = start("tag", folder, [{"tokens": ["Anna", "sat"], "tags": ["B-PER", "O"]}])
    assert torch.equal(model.classifier.weight, load_file(folder / "model.safetensors")["classifier.weight"])
    assert "replaced" not in caplog.text
    rows = [{"tokens": ["Anna", "sat"], "tags": ["B-PER", "O"]}]
    assert start("tag", folder, rows, label_names=["O", "B-PER"])[0].config.id2label == {0: "O", 1: "B-PER"}
    start("tag", folder, [{"tokens": ["Anna", "sat"], "tags": ["B-CAT", "O"]}])
    assert "'B-PER', 'I-LOC', 'O'], which is replaced by a new one for ['B-CAT', 'O']" in caplog.text


def test_a_reranker_keeps_its_logit_its_loss_and_its_tokenizers_limit(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "reranker")
    BertForSequenceClassification.from_pretrained(bert, num_labels=1).save_pretrained(folder)
    rows = [{"query": "who", "passage": word, "label": n % 2} for n, word in enumerate(files.WORDS[:5])]
    before = torch.tensor([answer["score"] for answer in predict(model=folder, data=rows)])
    wanted = F.binary_cross_entropy_with_logits(before, torch.arange(5.0) % 2, reduction="sum")
    for task in ("classify", "regress"):
        model, training = start(task, folder, rows)
        loss = training.loss_sums(model, training.batch(np.arange(5)).rounded_up(sequences=True))
        assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    signs = [row | {"label": 2 * row["label"] - 1} for row in rows]
    assert dev_task(start("classify", folder, signs)[1], source_of(signs)).count == 5
    assert start("regress", folder, [*signs, *rows])[0].config.problem_type == "regression"
    assert start("classify", folder, rows, label_names=["0", "1"])[0].config.num_labels == 2
    run = tmp_path / "run"
    scores = finetune(task="classify", model=folder, train=rows, dev=rows, output=run, steps=1, lr=1e-9, seq_len=8)
    again = evaluate(model=run / "model", data=rows)
    # Untrained logits nearly agree, so a correlation magnifies their last bit by their size over their spread.
    last_bit = torch.finfo(torch.float32).eps * before.abs().max() / before.std()
    assert again.pop("pearson") == pytest.approx(scores.pop("pearson"), abs=last_bit.item())
    assert again == pytest.approx(scores)
    assert [x["score"] for x in predict(model=run / "model", data=rows)] == pytest.approx(before.tolist(), abs=1e-5)
    assert AutoTokenizer.from_pretrained(run / "model").model_max_length == 64
    short, long = predict(model=run / "model", data=[("who", "cat " * count) for count in (4, 9)])
    assert short["score"] == pytest.approx(long["score"], abs=1e-6)


def test_spans_are_scored_by_their_characters_and_offsets_are_the_users(tuned, save):
    model, text = tuned("tag").model, " \t😀 the ANNA  sat 北京 ran Pari\u0301s on"
    wanted = [(text.index(word), text.index(word) + len(word)) for word in ("ANNA", "北京", "Pari\u0301s")]
    for data in ([text], save("t.txt", f"{text}\n"), save("t.csv", f'id,text\n1,"{text}"\n')):
        [answer] = predict(model=model, data=data)
        assert [text[start:end] for start, end in answer["offsets"]] == answer["words"]
        assert set(wanted) <= {(entity["start_char"], entity["end_char"]) for entity in answer["entities"]}
    rows = [{"text": "Anna sat París on", "entities": [[0, 4, "per"], [9, 12, "LOC"]]}]
    assert evaluate(model=model, data=rows)["f1"] == 0.5


def test_wnut_as_spans_has_the_entities_that_it_has_as_conll(bert, shared_data):
    _, conll = start("tag", bert, shared_data / "wnut17/emerging.dev.conll")

    def perfect(task):
        return F.one_hot(torch.as_tensor(task.examples.token_labels[task.examples.is_read])).float()

    answers = list(conll.objective.answers(conll.examples, perfect(conll)))
    rows = [{"text": x.text, "entities": y["entities"]} for x, y in zip(conll.examples.records, answers, strict=True)]
    _, spans = start("tag", bert, rows)
    assert sum(len(row["entities"]) for row in rows) == 836
    assert spans.objective.scores(spans.examples, perfect(spans))["f1"] == 1


def test_windows_find_what_cutting_misses_and_are_remembered(tuned, tmp_path):
    model, texts = tuned("multilabel").model, ["cat " * 12 + "paris on", "cat " * 14, "the good dog", ""]
    rows = {"text": texts[:3], "labels": [["paris"], [], ["good"]]}
    cut, whole = (predict(model=model, data=texts, seq_len=10, stride=stride) for stride in (None, 8))
    assert [[answer["labels"] for answer in x[:3]] for x in (cut, whole)] == [[[], [], ["good"]], rows["labels"]]
    flags = {"task": "multilabel", "model": model, "train": rows, "dev": rows, "seq_len": 10, "steps": 1, "lr": 1e-9}
    scores = finetune(**flags, stride=8, output=tmp_path)
    assert scores["accuracy"] == 1
    # Other batches round the loss differently.
    expected = scores | {"loss": pytest.approx(scores["loss"])}
    assert evaluate(model=tmp_path / "model", data=rows, micro_batch_size=2) == expected


def test_the_loss_over_windows_is_that_of_their_log_mean_exp(bert):
    rows = [{"text_a": "who", "text_b": " ".join(files.WORDS[:n]), "label": n % 2} for n in (2, 9, 13, 16, 21)]
    model, training = start("classify", bert, rows, seq_len=10, stride=99)
    assert training.examples.choices.tolist() == [1, 2, 3, 3, 4]
    batch = training.batch(np.arange(5))
    pooled = torch.stack([x.exp().mean(0).log() for x in training.outputs(model, batch).split([1, 2, 3, 3, 4])])
    losses = (
        training.loss_sums(model, batch.rounded_up(sequences=True)).sum(),
        5 * F.cross_entropy(pooled, batch.targets),
    )
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(x, list(model.parameters()))] for x in losses), rtol=1e-3, atol=1e-4
    )


def test_a_flag_that_would_do_nothing_is_refused(tuned):
    done = tuned("regress")
    with refused("reads no windows: drop --stride"):
        finetune(**done.flags, stride=8)
    with refused("--stride is for"):
        predict(model=done.model, data=["cat"], stride=8)
    with refused("--class_weights is for"):
        finetune(**done.flags, class_weights="balanced")


def test_a_released_run_that_recorded_an_unused_stride_is_the_same_run(tuned, tmp_path, caplog):
    run = shutil.copytree(tuned("classify").model.parent, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    del record["settings"]["class_weights"]
    (run / "run.json").write_text(json.dumps(record | {"settings": record["settings"] | {"stride": 128}}))
    with caplog.at_level(logging.INFO, "fastbert"):
        assert finetune(**tuned("classify").flags | {"output": run}) == tuned("classify").results
    assert "already finished" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_weighted_windows_train_the_same_from_a_graph(bert, tmp_path, monkeypatch, task):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    labels = [["a"], ["b"], ["b"]] if task == "classify" else [["a"], ["a", "b"], ["c"]]
    rows = [{"text": "the good cat " * (2 + n), "label": ",".join(labels[n % 3])} for n in range(12)]
    flags = {"task": task, "model": bert, "train": rows, "dev": "none", "steps": 4, "batch_size": 6, "seq_len": 16}
    flags |= {"stride": 8, "class_weights": "balanced", "dropout": 0, "log_every": 1, "lr": 1e-2}
    for graphs in (True, False):
        finetune(**flags, cuda_graphs=graphs, output=tmp_path / str(graphs))
    captured, plain = (logged(tmp_path / name, ["loss"]) for name in ("True", "False"))
    assert captured == [pytest.approx(loss, rel=1e-3) for loss in plain]
