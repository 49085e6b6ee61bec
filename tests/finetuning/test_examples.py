"""From records to batches, and from logits back to answers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertConfig, BertModel

from fastbert.data.tokenizer import load_tokenizer
from fastbert.tasks.finetuning.inputs import Splitter, window_starts
from fastbert.tasks.finetuning.setup import TASKS, scoring_data
from tests.finetuning import files
from tests.finetuning.conftest import model_and_examples, source_of


def perfect_logits(task, examples, batch):
    """From the targets that the loss would get."""
    if task == "regress":
        return batch.targets[:, None]
    if task == "qa":
        logits = torch.zeros(len(batch.input_ids), 2)
        return logits.scatter(0, batch.targets.view(-1, 2) + batch.cu_seqlens[:-1, None], 20)
    width = examples.most_choices if task == "choice" else examples.config.num_labels
    return 20.0 * F.one_hot(batch.token_labels if task == "tag" else batch.targets, width)


def perfect_scores(task, training):
    examples = TASKS[task](training.records, training.source, training.trained_setup())
    hands = np.array_split(np.random.default_rng(0).permutation(examples.count), 3)
    return examples.metrics([(hand, perfect_logits(task, examples, examples.batch(hand))) for hand in hands])


@pytest.mark.parametrize("seq_len", [12, 64])
@pytest.mark.parametrize("task", TASKS)
def test_perfect_logits_score_one(bert, tmp_path, task, seq_len):
    _, training = model_and_examples(task, bert, files.write(tmp_path, task, 37), seq_len)
    assert training.inputs.lengths.max() <= seq_len
    assert (training.count > 37) == (task in ("tag", "qa") and seq_len == 12)
    assert list(perfect_scores(task, training).values()) == pytest.approx([1] * len(perfect_scores(task, training)))


def test_perfect_logits_on_words_with_no_tokens_or_more_than_a_window(bert, save):
    path = save("t.conll", f"\u200b O\nAnna B-PER\ncat{'s' * 30} B-X\n\u0301 I-X\nParís B-LOC\n")
    assert perfect_scores("tag", model_and_examples("tag", bert, path, seq_len=8)[1])["f1"] == 1


def test_perfect_logits_keep_a_final_accent_and_a_long_answer(bert, save):
    answers = ["cafe\u0301", "İ ß 😀 anna", "dog " * 39 + "dog"]
    passage = " near ".join(answers)
    qas = [{"question": "who", "answers": [{"text": text, "answer_start": passage.index(text)}]} for text in answers]
    path = save("t.json", json.dumps({"data": [{"paragraphs": [{"context": passage, "qas": qas}]}]}))
    assert perfect_scores("qa", model_and_examples("qa", bert, path)[1]) == {"exact_match": 1, "f1": 1}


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
    _, training = model_and_examples(task, tmp_path, shared_data / name, 32 if task == "tag" else 384)
    assert min(perfect_scores(task, training).values()) >= least


def stock_loss(task, model, examples, number):
    """Of one example, summed over its terms. Alone it needs no padding, which stock QA would put in its softmax."""
    batch = examples.batch(np.array([number]))
    lengths = batch.cu_seqlens.diff().tolist()
    inputs = {name: getattr(batch, name).split(lengths) for name in ("input_ids", "token_type_ids")}
    inputs = {name: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) for name, rows in inputs.items()}
    inputs["attention_mask"] = inputs["input_ids"] > 0
    if task == "tag":
        labels = torch.full_like(batch.input_ids, -100).index_copy(0, batch.read_rows, batch.token_labels)
        return model(**inputs, labels=labels[None]).loss * len(batch.read_rows)
    if task == "qa":
        start, end = batch.targets.unbind(1)
        return model(**inputs, start_positions=start, end_positions=end).loss
    inputs = {name: rows[None] for name, rows in inputs.items()} if task == "choice" else inputs
    labels = torch.tensor([float(examples.records[number].label)]) if task == "regress" else batch.targets
    return model(**inputs, labels=labels).loss


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_loss_and_gradients_are_those_of_transformers(bert, tmp_path, task, rounded):
    model, examples = model_and_examples(task, bert, files.write(tmp_path, task, 11))
    batch = examples.batch(np.arange(11))
    ours = examples.loss_sums(model, batch.rounded_up() if rounded else batch).sum()
    theirs = sum(stock_loss(task, model, examples, number) for number in range(11))
    assert batch.counts == (sum(len(record.words) for record in examples.records) if task == "tag" else 11,)
    found, wanted = ([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_each_epoch_has_every_example_once_in_a_new_order(bert, tmp_path):
    _, examples = model_and_examples("classify", bert, files.write(tmp_path, "classify", 11))
    first, second = (np.concatenate([examples.step_numbers(s + n, 4) for n in range(3)]).tolist() for s in (1, 4))
    assert sorted(first) == sorted(second) == list(range(11)) and first != second


@given(st.integers(0, 100), st.integers(1, 30), st.integers(1, 40))
def test_windows_skip_nothing(length, room, stride):
    starts = window_starts(length, room, stride)
    assert {n for start in starts for n in range(start, min(start + room, length))} == set(range(length))


@pytest.mark.parametrize("seq_len", [10, 11])
def test_pairs_are_cut_as_transformers_cuts_them(bert, seq_len):
    tokenizer = AutoTokenizer.from_pretrained(bert)
    splitter = Splitter(tokenizer, seq_len)
    for texts in (["cat " * a, "dog " * b] for a in range(1, 10) for b in range(1, 10)):
        inputs = splitter.inputs([splitter.cut(list(splitter.ids(texts)))])
        batch, wanted = inputs.pack(np.array([0]), None, 0), tokenizer(*texts, truncation=True, max_length=seq_len)
        assert all(getattr(batch, name).tolist() == wanted[name] for name in ("input_ids", "token_type_ids"))


def test_a_typed_sep_is_text(bert, save):
    _, examples = model_and_examples("classify", bert, save("t.csv", "text,label\ncat [SEP] dog,a\ncat,b\n"))
    tokens = [files.VOCABULARY[number] for number in examples.batch(np.array([0])).input_ids]
    assert tokens == ["[CLS]", "cat", "[", "sep", "]", "dog", "[SEP]"]


def test_a_wrong_offset_leaves_training_but_is_still_scored(bert, save):
    qas = [{"id": f"q{n}", "question": "who", "answers": [{"text": "Anna", "answer_start": n}]} for n in (3, 1)]
    path = save("t.json", json.dumps({"data": [{"paragraphs": [{"context": "is Anna", "qas": qas}]}]}))
    _, training = model_and_examples("qa", bert, path)
    assert training.source.notes() == [
        "questions whose answer is not at its answer_start, left out: 1 (first at question q1)"
    ]
    assert (training.count, scoring_data(TASKS["qa"], source_of(path), training.trained_setup()).count) == (1, 2)
