"""`predict`, against stock transformers on the same folder."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fastbert
from fastbert.infer import rows
from fastbert.infer.runner import Runner
from fastbert.model.loading import load_config
from fastbert.tasks.embed import Embed
from fastbert.tasks.setup import OBJECTIVES, load_trained
from fastbert.tasks.task import Task
from fastbert.train.ranks import join_ranks
from tests import labelled_files as files
from tests.families import family_model
from tests.finetuning import DEV_SIZE, embed, evaluate, predict, refused, source_of, start


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(rows, "PART_ROWS", 16)


@pytest.fixture
def answered(tuned):
    """The stock model and tokenizer of a task's run, and its dev records with fastbert's answers."""

    def load(task, auto_class):
        done = tuned(task)
        answers = predict(model=done.model, data=done.dev)
        assert [answer["row"] for answer in answers] == list(range(DEV_SIZE))
        pairs = list(zip(OBJECTIVES[task].read(source_of(done.dev)), answers, strict=True))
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
    for (_, _, (prompt, *choices), _), answer in pairs:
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
        assert (answer["id"], answer["answer"]) == (record.identity["id"], wanted)
    assert {"", "北京", "París"} <= {answer["answer"] for _, answer in pairs}


def test_long_inputs_are_read_to_their_end(tuned):
    text = "the cat sat on the mat " * 40
    [answer] = predict(model=tuned("tag").model, data=[f"{text}París and 北京 sat"], seq_len=12)
    assert [(entity["type"], entity["text"], entity["start"]) for entity in answer["entities"]] == [
        ("LOC", "París", 240),
        ("LOC", "北京", 242),
    ]
    table = {"question": ["who?"] * 3, "context": [f"{text}Anna sat.", text, None]}
    assert [row["answer"] for row in predict(model=tuned("qa").model, data=table, seq_len=16)] == ["Anna", "", ""]
    assert predict(model=tuned("qa").model, data=table, no_answer=False)[1]["answer"]


def test_a_pretrained_model_fills_masks_and_scores_pairs(bert):
    pairs = [("the [MASK] sat on [MASK]", "a [MASK]"), ("the cat", "a dog")]
    model, tokenizer = hf.BertForPreTraining.from_pretrained(bert), hf.AutoTokenizer.from_pretrained(bert)
    for pair, answer in zip(pairs, predict(model=bert, data=pairs), strict=True):
        inputs = tokenizer(*pair, return_tensors="pt")
        tokens, follows = (logits[0].softmax(-1) for logits in model(**inputs).to_tuple())
        scores, ids = tokens[inputs["input_ids"][0] == tokenizer.mask_token_id].topk(5)
        found = [candidate for mask in answer["masks"] for candidate in mask]
        assert [candidate["token"] for candidate in found] == tokenizer.convert_ids_to_tokens(ids.flatten())
        assert [answer["is_next"], *(c["score"] for c in found)] == close(
            [follows[0].item(), *scores.flatten().tolist()]
        )


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "distilbert", "electra"])
def test_other_families_fill_masks_as_the_pipeline_does(bert, family):
    fill = hf.pipeline("fill-mask", str(folder := family_model(bert, family)), device="cpu")
    text = f"the {fill.tokenizer.mask_token} sat on a mat"
    [found] = predict(model=folder, data=[text])[0]["masks"]
    assert found == [{"token": x["token_str"].strip(), "score": close(x["score"])} for x in fill(text)]


def test_a_random_head_never_answers(bert, tmp_path):
    pairs, folder = {"text_a": ["[MASK]"], "text_b": ["cat"]}, shutil.copytree(bert, tmp_path / "model")
    hf.BertForMaskedLM.from_pretrained(bert).save_pretrained(folder)
    assert predict(model=folder, data=pairs)[0]["is_next"] is None
    hf.BertModel.from_pretrained(bert).save_pretrained(folder)
    with refused("has no trained head"):
        predict(model=folder, data=pairs)


@pytest.mark.parametrize("task", ["regress", "tag"])
def test_each_row_gets_one_answer_with_its_number_and_its_id(tuned, save, task):
    model, path = tuned(task).model, save("t.csv", 'key,id,text\na,007,good cat\nb,008,\nc,009,"bad\ndog"\n')
    assert [(x["row"], x["id"]) for x in predict(model=model, data=path)] == [(0, "007"), (1, "008"), (2, "009")]
    assert [x["id"] for x in predict(model=model, data=path, id="key")] == ["a", "b", "c"]
    assert [x["id"] for x in predict(model=model, data=[{"idx": 7, "text": ""}, {"text": None}])] == [7, None]
    assert [x["row"] for x in predict(model=model, data=save("t.txt", "good\n\nbad\n")) if "id" not in x] == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "count", "flags"),
    [
        ("one_column.csv", 3, {"header": True}),
        ("no_header.tsv", 3, {"header": False, "text": 1}),
        ("texts_with_commas.csv", 4, {"header": False, "delimiter": "none"}),
        ("empty_cell.csv", 3, None),
        ("nested.jsonl", 0, None),
        ("long_number.jsonl", 0, None),
    ],
)
def test_awkward_tables_give_their_rows_or_a_message(tuned, bert, cases, name, count, flags):
    for function, model in ((predict, tuned("regress").model), (embed, bert)):
        if not count:
            with refused(f"{name}, line 1: "):
                function(model=model, data=cases / "tables" / name)
            continue
        settled = function(model=model, data=cases / "tables" / name, **flags or {})
        try:
            guessed = function(model=model, data=cases / "tables" / name)
        except fastbert.InputError as error:
            assert any(f"--{flag}" in str(error) for flag in flags)
        else:
            assert str(guessed) == str(settled)
        assert len(settled) == count


def test_a_later_format_is_refused(tuned, tmp_path):
    folder = shutil.copytree(tuned("qa").model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    assert config["fastbert"].items() >= {"format_version": 1, "no_answer": True, "max_answer_len": 30}.items()
    (folder / "config.json").write_text(json.dumps(config | {"fastbert": {"format_version": 2}}))
    with refused("upgrade fastbert"):
        evaluate(model=folder, data=tuned("qa").dev)


def test_a_table_of_answers_holds_no_formula(tuned, save, tmp_path):
    path = save("t.csv", "question,context,id\nwho?,the Anna sat.,=1+1\nwho?,a Anna ran.,-5\n")
    predict(model=tuned("qa").model, data=path, output=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [(row["id"], row["answer"]) for row in csv.DictReader(file)] == [("'=1+1", "Anna"), ("-5", "Anna")]


def test_inputs_and_earlier_answers_survive_a_mistake(bert, save, tmp_path):
    content = '{"text": "[MASK]"}\n' * 300 + "{\n"
    data, output = save("t.jsonl", content), save("out.jsonl", "earlier")
    (tmp_path / "link.jsonl").symlink_to(data)
    for target, cause in [(tmp_path / "link.jsonl", "would overwrite --data"), (output, "line 301: not JSON")]:
        with refused(cause):
            predict(model=bert, data=data, output=target)
    assert (data.read_text(), output.read_text(), len(list(tmp_path.iterdir()))) == (content, "earlier", 3)


def test_one_job_at_a_time_writes_an_output(bert, tmp_path, monkeypatch):
    output, run_parts = tmp_path / "out.jsonl", rows.run_parts

    def with_a_second_job(*arguments):
        monkeypatch.setattr(rows, "run_parts", run_parts)
        with refused("being written by another job"):
            predict(model=bert, data=["b"], output=output)
        yield from run_parts(*arguments)

    monkeypatch.setattr(rows, "run_parts", with_a_second_job)
    answers = predict(model=bert, data=["a [MASK]", "[MASK]"], output=output)
    assert list(map(json.loads, output.read_text().splitlines())) == answers


def test_a_users_draft_stays_and_a_killed_jobs_goes(bert, save, tmp_path):
    output, draft = tmp_path / "out.jsonl", save("out.jsonl.draft", "mine")
    another_jobs, killed = (save(f".{name}.jsonl.{'0' * 16}.draft", "half") for name in ("other", "out"))
    predict(model=bert, data=["[MASK]"], output=output)
    assert draft.read_text() == "mine" and not killed.exists()
    assert sorted(tmp_path.iterdir()) == [another_jobs, output, draft]


@pytest.mark.parametrize(
    ("task", "scale", "precision", "cause"),
    [
        ("classify", torch.nan, "fp32", "layer.1.output.dense.weight is not finite: .* lower --lr"),
        ("qa", 1e38, "fp32", "weights are too large: its training has diverged"),
        ("tag", 1e7, "fp16", "in fp16: try --precision fp32"),
    ],
)
def test_values_that_are_not_finite_are_never_written_or_scored(tuned, tmp_path, task, scale, precision, cause):
    folder = shutil.copytree(tuned(task).model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["bert.encoder.layer.1.output.dense.weight"] *= scale
    save_file(weights, folder / "model.safetensors")
    flags = {"model": folder, "data": tuned(task).dev, "precision": precision}
    with refused(cause):
        predict(**flags, output=tmp_path / "out.jsonl")
    with refused(cause):
        evaluate(**flags)
    with refused(cause):
        embed(**flags | {"data": ["the cat"]}, output=tmp_path / "out.npy")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*OBJECTIVES, "fill", "embed"])
def test_outputs_from_a_graph_are_those_of_the_cpu(bert, tmp_path, name):
    """A wait for the device would spoil the capture, and slack must leave no trace."""
    kind = name if name in OBJECTIVES else "classify"
    model, task = start(kind, bert, files.write(tmp_path, kind, 5))
    objective, source = task.objective, task.examples.source
    if name == "fill":
        model, objective = load_trained(str(bert), load_config(str(bert)), None, source)
    elif name == "embed":
        model, objective = model.base_model, Embed(model.config, objective.splitter, "mean", [0, 2])
    task, numbers = Task(objective, task.examples.records, source), np.arange(5)
    with torch.no_grad():
        wanted = objective.outputs(model.eval(), task.batch(numbers))
    runner = Runner(model, join_ranks(), "fp32", cuda_graphs=True)
    for order in (numbers, numbers, numbers[::-1].copy()):
        found = runner(objective.outputs, task.batch(order)).cpu()
    assert len(found) > len(wanted)
    torch.testing.assert_close(task.in_order([(order, found)]), wanted, atol=1e-3, rtol=1e-3)
