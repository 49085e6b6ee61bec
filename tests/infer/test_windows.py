"""How long a model's windows are, and what a long text costs the short ones beside it."""

import pytest
import transformers as hf

from fastbert.tasks.task import Task
from tests import labelled_files as files
from tests.finetuning import embed, finetune, predict

TEXT = "the cat sat on a red mat " * 65


@pytest.mark.parametrize(("head", "usual"), [("TokenClassification", 128), ("QuestionAnswering", 384)])
def test_a_head_from_elsewhere_reads_windows_of_the_usual_training_length(bert, tmp_path, head, usual):
    hf.set_seed(0)
    config = hf.AutoConfig.from_pretrained(bert, max_position_embeddings=512)
    getattr(hf, f"BertFor{head}")(config).save_pretrained(model := tmp_path / "model")
    hf.AutoTokenizer.from_pretrained(bert).save_pretrained(model)
    data = [TEXT if usual == 128 else {"question": "who?", "context": TEXT}]
    default, at_usual, at_limit = (predict(model=model, data=data, seq_len=n) for n in (None, usual, 512))
    assert default == at_usual != at_limit
    assert len(embed(model=model, data=[TEXT], pooling="tokens")) == len(TEXT.split()) + 2

    task = "tag" if usual == 128 else "qa"
    train = files.write(tmp_path, task, 4)
    finetune(task=task, model=model, train=train, dev="none", steps=1, seq_len=512, output=tmp_path / "run")
    tuned = tmp_path / "run/model"
    assert predict(model=tuned, data=data) == predict(model=tuned, data=data, seq_len=512)


def test_the_hubs_squad_model_finds_an_answer_at_a_long_passages_end(hub):
    context = "".join(f"On day {n} Ann Lee went to Paris. " for n in range(62)) + "Tom Hill flew to Oslo."
    model = hub("distilbert/distilbert-base-cased-distilled-squad")
    assert predict(model=model, data=[{"question": "Who flew to Oslo?", "context": context}])[0]["answer"] == "Tom Hill"


def test_one_long_text_does_not_split_every_step_into_passes(bert, tmp_path, monkeypatch):
    rows = [{"text": f"{word} cat" + " sat" * n, "label": word} for n in range(32) for word in ("good", "bad")]
    flags = {"task": "classify", "model": bert, "train": [*rows, {"text": TEXT * 9, "label": "bad"}], "dev": rows}
    flags |= {"seq_len": 64, "stride": 64, "epochs": 1, "batch_size": 33, "dropout": 0, "lr": 1e-3}
    finetune(**flags, micro_batch_size=1, output=tmp_path / "one")
    batches, batch = [], Task.batch
    monkeypatch.setattr(Task, "batch", lambda *arguments: batches.append(None) or batch(*arguments))
    finetune(**flags, output=tmp_path / "run")
    assert len(batches) < 20
    scores = [predict(model=tmp_path / name / "model", data=["good cat"])[0]["scores"] for name in ("one", "run")]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
