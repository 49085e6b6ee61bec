"""What is fine-tuned here gives transformers the answers that `predict` gives."""

import functools

import pytest
import transformers as hf

from tests import awkward
from tests import labelled_files as files
from tests.families import FAMILIES, family_model
from tests.finetuning import evaluate, finetune, predict, start

TEXTS = [
    "<e1> Anna </e1> sat on París.",
    " the cats [SEP] </s> <pad> ran,  (Anna's)\n",
    "我住在北京。 Anna 在哪里?",
    "catdog e\u0301 😀 a\u200b \u200b [Q?]",
]
PAIRS = list(zip(TEXTS, ["who? ", "a <e1>", " in 北京", "dog"], strict=True))
# A RoBERTa whose tokenizer is BERT's has one segment, and its tokenizer numbers two.
every_family = pytest.mark.parametrize("family", [*FAMILIES, "roberta with wordpiece"])


def close(values):
    return pytest.approx(values, abs=1e-5)


@functools.cache
def with_markers(bert, family):
    kind, *other = family.split(" with wordpiece")
    tokenizer = awkward.with_added_tokens(bert, "bert" if other else kind)
    config = hf.AutoConfig.from_pretrained(family_model(bert, kind))
    config.update({"vocab_size": len(tokenizer), "max_position_embeddings": 130})
    hf.set_seed(0)
    hf.AutoModelForMaskedLM.from_config(config).save_pretrained(folder := bert.with_name(f"marked-{family}"))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def train(bert, tmp_path):
    def run(task, family, data=None, **flags):
        flags = {"steps": 1, "seq_len": 128, "dev": "none", "model": with_markers(bert, family)} | flags
        finetune(task=task, train=data or files.write(tmp_path, task, 8), output=tmp_path / "run", **flags)
        return str(tmp_path / "run/model")

    return run


@every_family
@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_texts_and_pairs(train, task, family):
    model = train(task, family)
    pipeline = hf.pipeline("text-classification", model, device="cpu", top_k=None)
    rows = [{"text": a, "text_pair": b} if task == "classify" else {"text": a} for a, b in [*PAIRS, ("cat", "")]]
    for answer, wanted in zip(predict(model=model, data=rows), pipeline(rows), strict=True):
        scores = answer.get("scores") or {"score": answer["score"]}
        assert scores == close({found["label"]: found["score"] for found in wanted})


@every_family
def test_choices(train, family):
    model, choices = train("choice", family), TEXTS[1:]
    [answer] = predict(model=model, data=[{"prompt": TEXTS[0], **{f"ending{n}": x for n, x in enumerate(choices)}}])
    inputs = hf.AutoTokenizer.from_pretrained(model)([TEXTS[0]] * 3, choices, padding=True, return_tensors="pt")
    logits = hf.AutoModelForMultipleChoice.from_pretrained(model)(**{k: x[None] for k, x in inputs.items()}).logits
    assert answer["scores"] == close(logits[0].softmax(0).tolist())


@every_family
def test_tags(train, family):
    model = train("tag", family)
    pipeline = hf.pipeline("token-classification", model, device="cpu", ignore_labels=[])
    # RoBERTa's post-processor trims the offsets, at times down to nothing.
    untrimmed = hf.AutoTokenizer.from_pretrained(model).backend_tokenizer
    untrimmed.post_processor = None
    for text, answer in zip(TEXTS, predict(model=model, data=TEXTS), strict=True):
        tokens, encoding, read = pipeline(text), untrimmed.encode(text), []
        for first in (encoding.char_to_token(start_char) for start_char, _ in answer["offsets"]):
            after_space = encoding.tokens[first - 1] in "Ġ▁" and len({*encoding.word_ids[first - 1 : first + 1]}) == 1
            read.append(tokens[first - after_space])
        assert "".join(answer["words"]).replace("\u200b", "") == "".join(text.replace("\u200b", "").split())
        assert (answer["tags"], answer["scores"]) == ([x["entity"] for x in read], close([x["score"] for x in read]))

    words = ["<e1>", "Anna's", "北", "京", "[SEP]", "cats", "."]
    [answer], tokens = predict(model=model, data=[{"tokens": words}]), pipeline(words, is_split_into_words=True)[0]
    encoding = pipeline.tokenizer(words, is_split_into_words=True, add_special_tokens=False)
    assert answer["scores"] == close([tokens[encoding.word_to_tokens(n).start]["score"] for n in range(len(words))])


@every_family
def test_questions(train, family):
    model = train("qa", family)
    stock, tokenizer = hf.AutoModelForQuestionAnswering.from_pretrained(model), hf.AutoTokenizer.from_pretrained(model)
    rows = [{"question": b, "context": a} for a, b in [*PAIRS, ("Anna sat", "who is " * 40)]]
    for row, answer in zip(rows, predict(model=model, data=rows, no_answer=False), strict=True):
        inputs = tokenizer(*row.values(), return_tensors="pt")
        passage = [position for position, part in enumerate(inputs.sequence_ids()) if part == 1]
        starts, ends = (logits[0, [0, *passage]].softmax(0)[1:] for logits in stock(**inputs).to_tuple())
        spans = starts.outer(ends).triu().tril(29)
        first, last = (inputs.token_to_chars(passage[n]) for n in divmod(int(spans.argmax()), len(passage)))
        assert answer["score"] == close(spans.max().item())
        assert answer["answer"].strip("\u0301") == row["context"][first.start : last.end].strip().strip("\u0301")


def test_the_saved_tokenizer_still_cuts_on_the_left(train, bert, tmp_path):
    hf.AutoModel.from_pretrained(bert).save_pretrained(tmp_path / "left")
    hf.AutoTokenizer.from_pretrained(bert, truncation_side="left").save_pretrained(tmp_path / "left")
    model, text = train("regress", "bert", model=tmp_path / "left", seq_len=64), "good " * 70 + "bad cat " * 20
    pipeline = hf.pipeline("text-classification", model, device="cpu")
    assert pipeline.tokenizer.truncation_side == "left"
    assert predict(model=model, data=[text])[0]["score"] == close(pipeline(text, truncation=True)[0]["score"])


CHINESE = [(before, city) for before in ("在", "哪里在", "在哪里 ") for city in ("北京", "上海")]


@pytest.mark.parametrize("form", ["spans", "characters"])
def test_chinese_under_unigram_is_learnt_as_it_is_served(train, tmp_path, form):
    """One city is a single piece, and the other is two."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "北京", "哪里", *"▁北京上海在哪里。"]
    hf.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces]).save_pretrained(tmp_path / "xlm")
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
    hf.set_seed(0)
    hf.XLMRobertaModel(hf.XLMRobertaConfig(vocab_size=len(pieces), **shape)).save_pretrained(tmp_path / "xlm")
    spans = [{"text": f"{a}{city}。", "entities": [[len(a), len(a) + 2, "LOC"]]} for a, city in CHINESE]
    words = [
        {"tokens": [*a.strip(), *city, "。"], "tags": [*"O" * len(a.strip()), "B-LOC", "I-LOC", "O"]}
        for a, city in CHINESE
    ]
    rows, served = (spans, spans) if form == "spans" else (words, spans[:4])
    model = train("tag", "bert", rows, model=tmp_path / "xlm", steps=80, lr=1e-2, dropout=0)
    pipeline = hf.pipeline("token-classification", model, device="cpu", aggregation_strategy="simple")
    for row, (_, city) in zip(served, CHINESE, strict=False):
        assert [found["word"] for found in pipeline(row["text"])] == [city]
    assert evaluate(model=model, data=served)["f1"] == evaluate(model=model, data=rows)["f1"] == 1


def test_a_token_across_an_entitys_edge_is_tagged_whole_and_counted(bert):
    rows = [{"text": "Anna 在北京", "entities": [[6, 8, "LOC"]]}]
    _, task = start("tag", with_markers(bert, "bert"), rows)
    [sentence] = task.examples.sentences
    assert (sentence.words, sentence.tags) == (["Anna", "在北", "京"], ["O", "B-LOC", "I-LOC"])
    assert "cross an entity's edge" in task.examples.source.notes()[0]
