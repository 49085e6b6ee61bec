"""The six functions, as a notebook or a server calls them."""

# ruff: noqa: F811
import dataclasses
import inspect
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import fastbert
from fastbert.data.tokenizer import load_tokenizer
from fastbert.model.batch import Batch
from fastbert.settings import FinetuneSettings
from fastbert.tasks import setup
from fastbert.tasks.tokenizing import load_splitter
from tests import labelled_files as files
from tests.families import FAMILIES, family_model
from tests.finetuning import bert, embed, evaluate, finetune, predict, refused, tuned  # noqa: F401
from tests.train.conftest import no_pictures  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_pictures")
ROWS = [{"text": f"the {word} cat", "label": word} for word in ("good", "bad", "good")]


def process_state():
    log, generators = logging.getLogger("fastbert"), (random.getstate(), np.random.get_state()[1].tolist())
    return {
        "environment": dict(os.environ),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "group": torch.distributed.is_initialized(),
        "logging": (list(logging.root.handlers), logging.root.level, list(log.handlers), log.level, log.propagate),
        "random": (*generators, torch.get_rng_state().tolist()),
        "threads": {thread for thread in threading.enumerate() if not thread.daemon},
    }


def write_documents(path):
    draw = random.Random(0)
    documents = ("\n".join(" ".join(files.filler(draw)) + "." for _ in range(6)) for _ in range(30))
    path.write_text("\n\n".join(documents))


def test_all_six_run_in_a_thread_and_again_and_leave_nothing_behind(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bert, tmp_path / "bert")
    write_documents(tmp_path / "text.txt")
    short = {"steps": 2, "seq_len": 16, "batch_size": 4, "precision": "fp32"}

    def everything(home):
        made = fastbert.prepare("~/text.txt", output=f"{home}/corpus", tokenizer="~/bert", workers=1)
        losses = fastbert.pretrain(data=f"{home}/corpus", model="~/bert", output=f"{home}/pre", **short)
        scores = finetune(
            task="classify", model=f"{home}/pre/model", train=ROWS, dev=ROWS, output=f"{home}/run", **short
        )
        assert evaluate(model=f"{home}/run/model", data=ROWS) == scores
        answers = predict(model=f"{home}/run/model", data=["the cat"], output=f"{home}/answers.jsonl")
        return made["documents"], losses, answers, embed(model=f"{home}/pre/model", data=["a", "cat"]).tolist()

    def importing(*arguments):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)  # As the first import of a model does.
        return load_splitter(*arguments)

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setattr(setup, "load_splitter", importing)
    before = process_state()
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(everything, ["~/a", "~/b"])
    with torch.inference_mode(), torch.autocast("cpu"):
        assert everything("~/c") == first == second
    assert process_state() == before
    assert first[0] == 30 and (tmp_path / "a/answers.jsonl").exists() and not (tmp_path / "~").exists()


@pytest.mark.parametrize("family", FAMILIES[:7])
def test_no_call_draws_from_seeds_or_rewinds_the_global_generator(bert, tmp_path, monkeypatch, family):
    """Draws in the midst of the calls, as another thread's are, go on as if there were no call."""
    start, draws, pack = family_model(bert, family), [], Batch.pack
    monkeypatch.setattr(Batch, "pack", lambda *x, **named: (draws.append(torch.rand(()).item()), pack(*x, **named))[1])
    own = torch.default_generator.clone_state()
    short = {"steps": 2, "seq_len": 16, "batch_size": 4, "dropout": 0.1}
    finetune(task="classify", model=start, train=ROWS, dev=ROWS, output=tmp_path / "run", **short)
    predict(model=tmp_path / "run/model", data=["the cat"])
    predict(model=start, data=[f"the {load_tokenizer(start).mask_token}"])
    embed(model=start, data=["the cat"])
    if family == "bert":
        write_documents(tmp_path / "text.txt")
        fastbert.prepare(tmp_path / "text.txt", output=tmp_path / "corpus", tokenizer=start, workers=1)
        short |= {"data": tmp_path / "corpus", "eval_count": 2, "activation_checkpointing": True}
        fastbert.pretrain(model="tiny", init="neighbours", output=tmp_path / "new", **short)
        fastbert.pretrain(model=tmp_path / "run/model", output=tmp_path / "onward", **short)
    draws.append(torch.rand(()).item())
    assert len(draws) > 9 and sorted(draws) == sorted(torch.rand((), generator=own).item() for _ in draws)


def test_training_from_python_imports_no_deepspeed_and_prints_no_result(bert, tmp_path):
    flags = {"task": "classify", "model": str(bert), "train": str(files.write(tmp_path, "classify", 8)), "dev": "none"}
    call = f"fastbert.finetune(**{flags}, output={str(tmp_path / 'run')!r}, steps=1, seq_len=16)"
    script = f"import sys, fastbert; {call}; print('deepspeed' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_every_form_of_data_gives_the_same_results(tuned, tmp_path):
    datasets = pytest.importorskip("datasets")
    model, rows = tuned("regress").model, [row | {"label": number} for number, row in enumerate(ROWS)]
    frame, texts = pd.DataFrame(rows, index=[7, 3, 5]), [row["text"] for row in rows]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    shards = [tmp_path / "a.csv", tmp_path / "b.csv"]
    frame[:2].to_csv(shards[0], index=False)
    frame[2:].to_csv(shards[1], index=False)
    tables = [frame, pa.Table.from_pylist(rows), datasets.Dataset.from_list(rows), tmp_path / "saved", shards]
    scores, answers = evaluate(model=model, data=rows), predict(model=model, data=texts)
    for table in [*tables, list(map(str, shards)), [tuple(row.values()) for row in rows]]:
        assert evaluate(model=model, data=table) == scores
    for table in [*tables, frame["text"], np.array(texts), iter(texts), str(tmp_path / "*.csv")]:
        assert predict(model=model, data=table) == answers


def test_the_signature_is_the_commands_flags():
    parameters = inspect.signature(fastbert.finetune).parameters
    assert parameters.keys() == {"config", *(field.name for field in dataclasses.fields(FinetuneSettings))}
    assert (parameters["epochs"].default, parameters["task"].default) == (3, inspect.Parameter.empty)
    assert {"embed", "InputError"} <= set(dir(fastbert)) and "Fine-tune a BERT" in fastbert.finetune.__doc__


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"epoch": 1}, "no setting 'epoch': try 'epochs'"),
        ({"model": None}, "needs model"),
        ({"epochs": 1.5}, "epochs must be a whole number, not 1.5"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"lr": "fast"}, "lr must be a number or None"),
        ({"task": "ner"}, "task must be 'classify' or 'multilabel'"),
        ({"text": [None]}, "text must be a list, each a string"),
        ({"epochs": np.int64(0)}, "--epochs must be above 0"),
        ({"train": 7}, "--train must be a list or a table"),
        ({"config": "absent.yaml"}, "config absent.yaml cannot be read"),
    ],
)
def test_a_wrong_keyword_or_value_is_an_input_error(changes, cause):
    with refused(cause):
        fastbert.finetune(**{"task": "classify", "model": "m", "train": ROWS, "dev": ROWS, "output": "o"} | changes)


def test_keywords_override_a_config_file(bert, tmp_path):
    (tmp_path / "c.yaml").write_text("pooling: cls\nlayers: [0, 1]\nnormalize: true\n")
    vectors = embed(model=bert, data=["cat"], config=tmp_path / "c.yaml", normalize=False)
    assert vectors.tolist() == embed(model=bert, data=["cat"], pooling="cls", layers=(0, 1)).tolist()


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra", "bert with unigram"])
def test_a_corpus_that_was_trained_on_is_scored_on_its_heldout_part(bert, tmp_path, caplog, family):
    start, corpus = family_model(bert, family), tmp_path / "corpus"
    write_documents(tmp_path / "text.txt")
    with (tmp_path / "text.txt").open("a") as text:
        text.write("\n\n" + "The cat saw ζ. " * 90)
    fastbert.prepare(tmp_path / "text.txt", output=corpus, tokenizer=start, workers=1)
    caplog.clear()
    flags = {"data": corpus, "seq_len": 32, "precision": "fp32"}
    results = fastbert.pretrain(**flags, model=start, output=tmp_path / "run", steps=2, batch_size=4)
    model = shutil.move(tmp_path / "run/model", tmp_path / "moved")
    assert fastbert.evaluate(**flags, model=model) == pytest.approx(results | {"split": "heldout"})
    assert fastbert.evaluate(**flags, model=model, split="train", count=2)["split"] == "train"
    assert fastbert.evaluate(**flags, model=start, count=2)["split"] == "all"
    assert ("nsp_loss" in results) == (family == "bert") and ("are unknown" in caplog.text) == (family != "roberta")
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["nsp"] == (family == "bert")
