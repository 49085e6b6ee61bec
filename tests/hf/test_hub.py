"""Real checkpoints, through the libraries that load them."""

import copy

import pytest
import torch
import transformers

import fastbert
from fastbert import hf
from tests import DEVICE
from tests.hf.models import assert_same, matmul_rows, pair

TINY, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Paris is the [MASK] of France.", "A [MASK]!", "Ada Lovelace wrote the first [MASK] in London, long ago."]


def load(hub, name, checkpoint):
    def one(package):
        torch.manual_seed(0)
        return getattr(package, name).from_pretrained(hub(checkpoint)).to(DEVICE)

    return one(transformers), one(fastbert)


@pytest.fixture(scope="module")
def tokenizer(hub):
    return transformers.AutoTokenizer.from_pretrained(hub(MINILM))


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [("BertForPreTraining", TINY), ("BertForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2")],
)
def test_outputs_and_gradients(hub, tokenizer, name, checkpoint, monkeypatch):
    inputs = dict(tokenizer(TEXTS, TEXTS[::-1], padding=True, padding_side="left", return_tensors="pt").to(DEVICE))
    if name == "BertForPreTraining":
        inputs["labels"] = torch.where(inputs["input_ids"] == tokenizer.mask_token_id, 3007, -100)
        inputs["next_sentence_label"] = torch.tensor([0, 1, 0], device=DEVICE)
    # Real weights have outliers that magnify fp32's rounding, which would hide a small fault.
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    assert_same(*(model.double() for model in load(hub, name, checkpoint)), inputs)


@pytest.mark.parametrize(
    ("auto", "checkpoint"),
    [
        ("AutoModelForMaskedLM", "FacebookAI/roberta-base"),
        ("AutoModelForQuestionAnswering", "distilbert/distilbert-base-cased-distilled-squad"),
    ],
)
def test_other_families_with_left_padding_and_a_pad_token_in_the_text(hub, auto, checkpoint, monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub(checkpoint), padding_side="left")
    texts = ["Who wrote it?", f"Ada {tokenizer.pad_token} Lovelace wrote it in London."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    model = getattr(hf, auto).from_pretrained(checkpoint).to(DEVICE)
    torch.testing.assert_close(model(**inputs), model(**inputs, use_transformers=True), rtol=1e-4, atol=1e-3)


def test_a_real_model_on_each_backend(hub, tokenizer, backend):
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE))
    models = load(hub, "BertForNextSentencePrediction", TINY)
    for model in models:
        # The interpreter would take a minute over the gradient of 30,522 embeddings.
        model.bert.embeddings.requires_grad_(False)
    assert_same(*models, inputs | {"labels": torch.tensor([0, 1, 0], device=DEVICE)})


def test_old_names_of_weights_load(hub, tmp_path):
    """bert-base-uncased has `gamma` and `beta`, and no decoder."""
    stock = transformers.BertForMaskedLM.from_pretrained(hub(TINY))
    stock.config.save_pretrained(tmp_path)
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in stock.named_parameters()
    }
    torch.save(old, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(fastbert.BertForMaskedLM.from_pretrained(tmp_path).state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("fill-mask", "BertForMaskedLM"),
        ("text-classification", "BertForSequenceClassification"),
        ("token-classification", "BertForTokenClassification"),
    ],
)
def test_pipeline(hub, tokenizer, task, name):
    def answers(model):
        found = transformers.pipeline(task, model=model, tokenizer=tokenizer, device=DEVICE)(TEXTS, batch_size=3)
        return [entry for text in found for entry in (text if isinstance(text, list) else [text])]

    expected, found = map(answers, load(hub, name, TINY))
    assert len(found) >= 3 and found == [pytest.approx(entry, abs=1e-5) for entry in expected]


def test_only_callers_that_mask_padding_skip_it(tokenizer, tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.modules import CNN

    mask = tokenizer(TEXTS, padding=True, return_tensors="pt")["attention_mask"]
    real, everything = 2 * mask.sum(), 2 * mask.numel()
    model = pair("BertForTokenClassification", vocab_size=len(tokenizer))[1]
    for task, part, rows in (("token-classification", model, real), ("feature-extraction", model.bert, everything)):
        run = transformers.pipeline(task, model=part, tokenizer=tokenizer, device=DEVICE)
        assert matmul_rows(lambda run=run: run(TEXTS, batch_size=3)) == rows

    model.bert.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pooled = fastbert.fuse(st.SentenceTransformer(str(tmp_path)))
    assert matmul_rows(lambda: pooled.encode(TEXTS)) == real
    assert matmul_rows(lambda: pooled[0](pooled.preprocess(TEXTS).to(DEVICE))) == everything
    convolved = st.SentenceTransformer(modules=[pooled[0], CNN(32, 32, [3]), pooled[1]])
    assert matmul_rows(lambda: convolved.encode(TEXTS)) == everything


def test_sentence_transformers_encode_and_train(hub, tmp_path, lone_process):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    stock = st.SentenceTransformer(
        hub(MINILM), config_kwargs={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    )
    fused = fastbert.fuse(copy.deepcopy(stock))
    before = stock.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(fused.encode(TEXTS, convert_to_tensor=True), before)
    data = pytest.importorskip("datasets").Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
    for model in (stock, fused):
        options = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.05, "save_strategy": "no", "report_to": "none"}
        arguments = st.SentenceTransformerTrainingArguments(tmp_path, **options)
        st.SentenceTransformerTrainer(model, arguments, data, loss=MultipleNegativesRankingLoss(model)).train()
    after = stock.encode(TEXTS, convert_to_tensor=True)
    assert (after - before).abs().max() > 1e-3
    fused.save(str(tmp_path / "saved"))
    torch.testing.assert_close(
        st.SentenceTransformer(str(tmp_path / "saved")).encode(TEXTS, convert_to_tensor=True), after
    )
