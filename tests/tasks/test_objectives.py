"""From records to batches and losses, and from outputs back to answers, for each family and kind of tokenizer."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, BertConfig, BertModel

from fastbert.data.tokenizer import load_tokenizer
from fastbert.model.batch import IGNORED
from fastbert.tasks.setup import OBJECTIVES, dev_task
from fastbert.tasks.task import Task
from tests import labelled_files as files
from tests.families import FAMILIES, family_model
from tests.finetuning import source_of, start


def perfect_logits(name, task, batch):
    """From the targets that the loss would get."""
    if name == "regress":
        return batch.targets[:, None]
    if name == "multilabel":
        return 20.0 * batch.targets - 10
    if name == "qa":
        return torch.zeros(len(batch.input_ids), 2).scatter(0, batch.targets + batch.cu_seqlens[:-1, None], 20)
    if name == "choice":
        return torch.zeros(len(batch.read_rows), 1).index_fill(0, batch.cu_choices[:-1] + batch.targets, 20)
    return 20.0 * F.one_hot(batch.token_labels if name == "tag" else batch.targets, task.objective.config.num_labels)


def perfect_scores(name, training):
    """Each batch's outputs end in slack, which must be dropped."""
    source = training.examples.source
    source.training = False
    task = Task(training.objective, training.examples.records, source)
    batches = np.array_split(np.random.default_rng(0).permutation(task.count), min(3, task.count))
    logits = [perfect_logits(name, task, task.batch(numbers)) for numbers in batches]
    scores = task.metrics([(n, F.pad(x, (0, 0, 0, 2), value=torch.nan)) for n, x in zip(batches, logits, strict=True)])
    assert scores.pop("loss") == pytest.approx(0, abs=1e-3)
    return scores


@pytest.mark.parametrize(("family", "seq_len"), [("bert", 12), ("bert", 64), ("roberta", 36), ("xlm-roberta", 24)])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_perfect_logits_score_one(bert, tmp_path, name, family, seq_len):
    _, training = start(name, family_model(bert, family), files.write(tmp_path, name, 37), seq_len)
    assert training.examples.inputs.lengths.max() <= seq_len
    assert family != "bert" or (training.count > 37) == (name in ("tag", "qa") and seq_len == 12)
    scores = perfect_scores(name, training)
    assert scores == pytest.approx(dict.fromkeys(scores, 1))


def test_perfect_logits_on_words_with_no_tokens_or_more_than_a_window(bert, save):
    path = save("t.conll", f"\u200b O\nAnna B-PER\ncat{'s' * 30} B-X\n\u0301 I-X\nParís B-LOC\n")
    assert perfect_scores("tag", start("tag", bert, path, seq_len=8)[1])["f1"] == 1


def test_perfect_logits_keep_a_final_accent_and_a_long_answer(bert, save):
    answers = ["cafe\u0301", "İ ß 😀 anna", "dog " * 39 + "dog"]
    passage = " near ".join(answers)
    qas = [{"question": "who", "answers": [{"text": text, "answer_start": passage.index(text)}]} for text in answers]
    path = save("t.json", json.dumps({"data": [{"paragraphs": [{"context": passage, "qas": qas}]}]}))
    assert perfect_scores("qa", start("qa", bert, path)[1]) == {"exact_match": 1, "f1": 1}


@pytest.mark.parametrize(
    ("task", "name", "vocabulary", "least"),
    [
        ("tag", "wnut17/emerging.dev.conll", "uncased", 1),
        # A few published answers begin or end inside a token, or have a wrong offset.
        ("qa", "xquad/xquad.en.json", "uncased", 0.995),
        ("qa", "cmrc2018/cmrc2018_trial.json", "chinese", 0.98),
    ],
)
def test_perfect_logits_on_published_files(shared_data, tmp_path, task, name, vocabulary, least):
    tokenizer = load_tokenizer(shared_data / f"vocab/bert-base-{vocabulary}")
    tokenizer.save_pretrained(tmp_path)
    shape = {"hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16, "num_hidden_layers": 1}
    BertModel(BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(tmp_path)
    _, training = start(task, tmp_path, shared_data / name, 32 if task == "tag" else 384)
    assert min(perfect_scores(task, training).values()) >= least


def stock_loss(name, model, tokenizer, record):
    """Of one record through transformers' own tokenizer, summed over its terms."""
    if name == "tag":
        inputs = tokenizer(record.words, is_split_into_words=True, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], IGNORED)
        for word, tag in enumerate(record.tags):
            labels[0, inputs.word_to_tokens(word).start] = model.config.label2id[tag]
        return model(**inputs, labels=labels).loss * len(record.words)
    if name == "qa":
        inputs = tokenizer(record.question, record.passage, return_tensors="pt")
        start, end = record.span or (0, 0)
        tokens = enumerate(zip(inputs.sequence_ids(), inputs.encodings[0].offsets, strict=True))
        inside = [n for n, (text, (first, last)) in tokens if text == 1 and first < end and last > start] or [0]
        return model(**inputs, start_positions=torch.tensor(inside[:1]), end_positions=torch.tensor(inside[-1:])).loss
    if name == "choice":
        inputs = tokenizer([record.texts[0]] * 3, record.texts[1:], padding=True, return_tensors="pt")
        return model(**{key: rows[None] for key, rows in inputs.items()}, labels=torch.tensor([int(record.label)])).loss
    if name == "multilabel":
        wanted = torch.tensor([[float(label in record.label) for label in model.config.label2id]])
        return model(**tokenizer(*record.texts, return_tensors="pt"), labels=wanted).loss
    label = float(record.label) if name == "regress" else model.config.label2id[record.label]
    return model(**tokenizer(*record.texts, return_tensors="pt"), labels=torch.tensor([label])).loss


@pytest.mark.parametrize(("family", "slack"), [("bert", True), *((family, False) for family in FAMILIES)])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_loss_and_gradients_are_those_of_transformers(bert, tmp_path, name, family, slack):
    model, task = start(name, family_model(bert, family), files.write(tmp_path, name, 5))
    task.objective.splitter.tokenizer.save_pretrained(tmp_path)
    tokenizer, records, batch = AutoTokenizer.from_pretrained(tmp_path), task.examples.records, task.batch(np.arange(5))
    ours = task.loss_sums(model, batch.rounded_up(sequences=True) if slack else batch).sum()
    theirs = sum(stock_loss(name, model, tokenizer, record) for record in records)
    assert batch.counts == (sum(len(record.words) for record in records) if name == "tag" else 5,)
    found, wanted = ([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_each_epoch_has_every_example_once_in_a_new_order(bert, tmp_path):
    _, task = start("classify", bert, files.write(tmp_path, "classify", 11))
    first, second = (np.concatenate([task.step_numbers(s + n, 4) for n in range(3)]).tolist() for s in (1, 4))
    assert sorted(first) == sorted(second) == list(range(11)) and first != second


def test_a_wrong_offset_leaves_training_but_is_still_scored(bert, save):
    qas = [{"id": f"q{n}", "question": "who", "answers": [{"text": "Anna", "answer_start": n}]} for n in (3, 1)]
    path = save("t.json", json.dumps({"data": [{"paragraphs": [{"context": "is Anna", "qas": qas}]}]}))
    _, training = start("qa", bert, path)
    assert training.examples.source.notes() == [
        "questions whose answer is not at its answer_start, left out: 1 (first at question q1)"
    ]
    assert (training.count, dev_task(training, source_of(path)).count) == (1, 2)


@pytest.mark.parametrize(
    "answers", ['[{""text"": ""Anna"", ""answer_start"": 3.0}]', "{'text': ['Anna'], 'answer_start': [3]}"]
)
def test_answers_as_pandas_saves_them(bert, save, answers):
    _, training = start("qa", bert, save("t.csv", f'question,context,answers\nwho,is Anna,"{answers}"\n'))
    assert training.examples.targets.tolist() == [[4, 4]]
