"""`predict` and `embed`, against stock transformers on the same folder."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf

from fastbert.commands import predict
from fastbert.tasks.finetuning.setup import TASKS
from tests.finetuning import files
from tests.finetuning.conftest import DEV_SIZE, arguments, predictions, run, source_of

pytestmark = pytest.mark.usefixtures("small_parts")


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(predict, "PART_ROWS", 16)


@pytest.fixture
def answered(tuned, tmp_path):
    """The stock model and tokenizer of a task's run, and its dev records with fastbert's answers."""

    def load(task, auto_class):
        done = tuned(task)
        pairs = list(
            zip(TASKS[task].read(source_of(done.dev)), predictions(done.model, done.dev, tmp_path), strict=True)
        )
        assert len(pairs) == DEV_SIZE
        return auto_class.from_pretrained(done.model), hf.AutoTokenizer.from_pretrained(done.model), pairs

    return load


def close(values):
    return pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_texts_match_the_pipeline(answered, task):
    model, tokenizer, pairs = answered(task, hf.AutoModelForSequenceClassification)
    pipeline = hf.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    for record, answer in pairs:
        [wanted] = pipeline([dict(zip(("text", "text_pair"), record.texts, strict=False))])
        assert (answer.get("label", "score"), answer["score"]) == (wanted["label"], close(wanted["score"]))


def test_choices_match(answered):
    model, tokenizer, pairs = answered("choice", hf.AutoModelForMultipleChoice)
    for (_, (prompt, *choices), _), answer in pairs:
        inputs = tokenizer([prompt] * 3, choices, padding=True, return_tensors="pt")
        wanted = model(**{name: rows[None] for name, rows in inputs.items()}).logits[0].softmax(0)
        assert (answer["choice"], answer["scores"]) == (choices[wanted.argmax()], close(wanted.tolist()))


def test_tags_match(answered):
    model, tokenizer, pairs = answered("tag", hf.AutoModelForTokenClassification)
    for record, answer in pairs:
        inputs = tokenizer(record.words, is_split_into_words=True, return_tensors="pt")
        firsts = [inputs.word_to_tokens(word).start for word in range(len(record.words))]
        scores, tags = model(**inputs).logits[0, firsts].softmax(1).max(1)
        assert answer["tags"] == [model.config.id2label[tag] for tag in tags.tolist()]
        assert answer["scores"] == close(scores.tolist())


def test_spans_match(answered):
    model, tokenizer, pairs = answered("qa", hf.AutoModelForQuestionAnswering)
    for record, answer in pairs:
        inputs = tokenizer(record.question, record.passage, return_tensors="pt")
        starts, ends = (logits[0].tolist() for logits in model(**inputs).to_tuple())
        passage = [position for position, part in enumerate(inputs.sequence_ids()) if part == 1]
        spans = [(0, 0), *((first, last) for first in passage for last in passage if 0 <= last - first < 30)]
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        wanted = record.passage[inputs.token_to_chars(first).start : inputs.token_to_chars(last).end] if first else ""
        assert (answer["id"], answer["answer"]) == (record.id, wanted)
    assert {"", "北京", "París"} <= {answer["answer"] for _, answer in pairs}


def test_long_inputs_are_read_to_their_end(tuned, save, tmp_path):
    text = "the cat sat on the mat " * 40
    [answer] = predictions(tuned("tag").model, save("t.txt", f"{text}París and 北京 sat\n"), tmp_path, seq_len=12)
    assert [(entity["type"], entity["text"], entity["start"]) for entity in answer["entities"]] == [
        ("LOC", "París", 240),
        ("LOC", "北京", 242),
    ]
    path = save("t.csv", f"question,context\nwho?,{text}Anna sat.\nwho?,{text}\nwho?,\n")
    assert [row["answer"] for row in predictions(tuned("qa").model, path, tmp_path, seq_len=16)] == ["Anna", "", ""]
    assert predictions(tuned("qa").model, path, tmp_path, no_answer=False)[1]["answer"]


def test_a_pretrained_model_fills_masks_and_scores_pairs(bert, save, tmp_path):
    pairs = [("the [MASK] sat on [MASK]", "a [MASK]"), ("the cat", "a dog")]
    path = save("t.csv", "text_a,text_b\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    model, tokenizer = hf.BertForPreTraining.from_pretrained(bert), hf.AutoTokenizer.from_pretrained(bert)
    for pair, answer in zip(pairs, predictions(bert, path, tmp_path), strict=True):
        inputs = tokenizer(*pair, return_tensors="pt")
        tokens, follows = (logits[0].softmax(-1) for logits in model(**inputs).to_tuple())
        scores, ids = tokens[inputs["input_ids"][0] == tokenizer.mask_token_id].topk(5)
        found = [candidate for mask in answer["masks"] for candidate in mask]
        assert [candidate["token"] for candidate in found] == [files.VOCABULARY[n] for n in ids.flatten()]
        assert [answer["is_next"], *(c["score"] for c in found)] == close(
            [follows[0].item(), *scores.flatten().tolist()]
        )


def test_a_random_head_never_answers(bert, save, tmp_path, refusal):
    path, folder = save("t.csv", "text_a,text_b\n[MASK],cat\n"), shutil.copytree(bert, tmp_path / "model")
    hf.BertForMaskedLM.from_pretrained(bert).save_pretrained(folder)
    assert predictions(folder, path, tmp_path)[0]["is_next"] is None
    hf.BertModel.from_pretrained(bert).save_pretrained(folder)
    assert "has no trained head" in refusal(arguments("predict", model=folder, data=path, output=tmp_path / "o.jsonl"))


def test_the_trained_columns_are_read_again(bert, save, tmp_path):
    path = save("t.csv", "text,title,label\nthe cat,a good dog,x\nthe cat,a bad bird,y\n")
    run("finetune", task="classify", model=bert, train=path, dev=path, output=tmp_path / "run", text="title", seq_len=9)
    first, second = predictions(tmp_path / "run/model", path, tmp_path)
    assert first["score"] != second["score"]


def test_a_later_format_is_refused(tuned, tmp_path, refusal):
    folder = shutil.copytree(tuned("qa").model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    saved = {"format_version": 1, "columns": {}, "stride": 128, "no_answer": True, "max_answer_len": 30}
    assert config["fastbert"] == saved
    (folder / "config.json").write_text(json.dumps(config | {"fastbert": {"format_version": 2}}))
    assert "upgrade fastbert" in refusal(arguments("evaluate", model=folder, data=tuned("qa").dev))


def test_a_table_of_answers_holds_no_formula(tuned, save, tmp_path):
    path = save("t.csv", "question,context,id\nwho?,the Anna sat.,=1+1\nwho?,a Anna ran.,-5\n")
    run("predict", model=tuned("qa").model, data=path, output=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [(row["id"], row["answer"]) for row in csv.DictReader(file)] == [("'=1+1", "Anna"), ("-5", "Anna")]


def test_inputs_and_earlier_answers_survive_a_mistake(bert, save, tmp_path, refusal):
    content = '{"text": "[MASK]"}\n' * 300 + "{\n"
    data, output = save("t.jsonl", content), save("out.jsonl", "earlier")
    (tmp_path / "link.jsonl").symlink_to(data)
    for target, cause in [(tmp_path / "link.jsonl", "would overwrite --data"), (output, "line 301: not JSON")]:
        assert cause in refusal(arguments("predict", model=bert, data=data, output=target))
    assert (data.read_text(), output.read_text(), len(list(tmp_path.iterdir()))) == (content, "earlier", 3)


@pytest.mark.parametrize("layers", [[-1], [0, -1, 1]])
@pytest.mark.parametrize("pooling", ["mean", "cls", "tokens"])
def test_vectors_match(bert, save, tmp_path, pooling, layers):
    texts = [" ".join(files.WORDS[number % 7 : 7 + number % 11]) for number in range(131)]
    flags = {"model": bert, "data": save("t.txt", "\n".join(texts)), "output": tmp_path / "v.npy"}
    shape = run("embed", **flags, pooling=pooling, layers=layers, normalize=pooling == "cls")
    tokenizer = hf.AutoTokenizer.from_pretrained(bert)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    states = hf.BertModel.from_pretrained(bert)(**inputs, output_hidden_states=True).hidden_states
    hidden, real = torch.cat([states[layer] for layer in layers], 2).detach(), inputs["attention_mask"].bool()
    mean = (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    wanted = {"mean": mean, "cls": torch.nn.functional.normalize(hidden[:, 0]), "tokens": hidden[real]}[pooling]
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), wanted, atol=1e-4)
    assert (shape["rows"], shape["width"]) == wanted.shape
    if pooling == "tokens":
        *_, last = map(json.loads, (tmp_path / "v.tokens.jsonl").read_text().splitlines())
        assert last == {"start": int(real[:-1].sum()), "end": len(wanted), "tokens": tokenizer(texts[-1]).tokens()}


def test_embed_names_a_bad_flag(bert, save, tmp_path, refusal):
    flags = {"model": bert, "data": save("t.txt", "cat"), "output": tmp_path / "v.npy"}
    assert "has 2 layers" in refusal(arguments("embed", **flags, layers=3))
    assert "must end in .npy" in refusal(arguments("embed", **flags | {"output": tmp_path / "v.csv"}))
    assert "holds no examples" in refusal(arguments("embed", **flags | {"data": save("empty.txt", "\n")}))
    assert not (tmp_path / "v.npy").exists()
