"""What a saved model's folder holds."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import fastbert
from fastbert.data.tokenizer import load_tokenizer
from fastbert.model import loading
from fastbert.runs.checkpoint import save_model
from tests.families import FAMILIES, family_model
from tests.finetuning import embed, finetune, predict
from tests.runs.test_resume import edit

pytestmark = pytest.mark.usefixtures("no_pictures")
TEXTS = ["the class of a value", "the value " * 30]
UNMOVED = {"steps": 1, "lr": 1e-12, "seq_len": 16, "batch_size": 2}
SAVED = ["model", "checkpoints/step-000000001/model", "best"]


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("head", ["PreTraining", "SequenceClassification"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_files_are_those_that_transformers_saves(bert, tmp_path, family, head):
    name = str(family_model(bert, family))
    config, tokenizer = loading.load_config(name), load_tokenizer(name)
    model, _ = loading.load_model(loading.model_class(config, head), name, config)
    save_model(tmp_path / "ours", model, tokenizer, {})
    model.save_pretrained(tmp_path / "stock", save_original_format=False)
    tokenizer.save_pretrained(tmp_path / "stock")
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "stock")


@pytest.fixture
def st():
    return pytest.importorskip("sentence_transformers")


def rows_of(labels):
    return [{"query": f"line {n}", "passage": TEXTS[0], "label": label} for n, label in enumerate(labels)]


def test_an_embedder_keeps_its_vectors(st, start, corpus, tmp_path, caplog):
    modules = st.sentence_transformer.modules
    parts = [modules.Transformer(str(start), max_seq_length=20), modules.Pooling(32, "cls"), modules.Dense(32, 8)]
    prompts = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
    model = st.SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu", **prompts)
    model.save_pretrained(str(tmp_path / "st"), create_model_card=False)
    torch.save(parts[2].state_dict(), tmp_path / "st/2_Dense/pytorch_model.bin")
    (tmp_path / "st/2_Dense/model.safetensors").unlink()
    fastbert.pretrain(model=tmp_path / "st", data=corpus, output=tmp_path / "pre", eval_count=2, **UNMOVED)
    assert "without them" not in caplog.text
    rows = rows_of("ab")
    finetune(task="classify", model=tmp_path / "pre/model", train=rows, dev=rows, output=tmp_path / "run", **UNMOVED)
    assert "Pooling, Dense, Normalize, prompts are kept" in caplog.text and "without them" in caplog.text
    for folder in [*(tmp_path / "pre" / name for name in SAVED[:2]), *(tmp_path / "run" / name for name in SAVED)]:
        for vectors in (embed(model=folder, data=TEXTS), st.SentenceTransformer(str(folder)).encode(TEXTS)):
            np.testing.assert_allclose(vectors, model.encode(TEXTS), atol=1e-5)
        assert not list(folder.rglob("*.bin"))
    served = st.CrossEncoder(str(tmp_path / "run/model")).predict([("line 0", TEXTS[0])], apply_softmax=True)[0]
    assert served == pytest.approx(list(predict(model=tmp_path / "run/model", data=rows)[0]["scores"].values()))


def test_a_cross_encoder_keeps_its_activation_as_long_as_its_head(st, start, tmp_path, caplog):
    model = st.CrossEncoder(str(start), num_labels=1, activation_fn=torch.nn.Tanh(), device="cpu")
    model.config.sbert_ce_default_activation_function = "torch.nn.Tanh"
    model.save_pretrained(str(tmp_path / "ce"), create_model_card=False)
    pairs = [("line 0", TEXTS[0])]
    for output, rows in (("same", rows_of([0, 1])), ("other", rows_of("abc"))):
        assert "activation" not in caplog.text
        finetune(task="classify", model=tmp_path / "ce", train=rows, dev=rows, output=tmp_path / output, **UNMOVED)
    for name in SAVED:
        scores = st.CrossEncoder(str(tmp_path / "same" / name)).predict(pairs)
        assert scores == pytest.approx(model.predict(pairs), abs=1e-6)
    assert "activation belong to a head that is replaced" in caplog.text
    assert isinstance(st.CrossEncoder(str(tmp_path / "other/model")).activation_fn, torch.nn.Identity)


def test_a_model_from_the_hub_keeps_its_modules_and_is_named_as_the_base(hub, tmp_path):
    name = hub("sentence-transformers/all-MiniLM-L6-v2")
    finetune(task="classify", model=name, train=rows_of("ab"), dev="none", output=tmp_path, **UNMOVED)
    texts = [TEXTS[0], "one two three " * 99 + "four " * 99]
    np.testing.assert_allclose(embed(model=tmp_path / "model", data=texts), embed(model=name, data=texts), atol=1e-5)
    assert ModelCard.load(tmp_path / "model/README.md").data.base_model == name


def test_the_card_has_the_labels_as_text_the_scores_and_no_rows_or_paths(start, tmp_path):
    labels = sorted(["```\n# <script>", "--- | *好* ![a](b)", "{{ 7 }}: '"])
    (data := tmp_path / "private.jsonl").write_text("\n".join(map(json.dumps, rows_of(labels))))
    model, run = shutil.copytree(start, tmp_path / "private-model"), tmp_path / "private-run"
    edit(model / "config.json", lambda stored: stored.update(_name_or_path=str(model)))
    edit(model / "tokenizer_config.json", lambda x: x.update(name_or_path=str(model), tokenizer_file=f"{model}/t"))
    scores = finetune(task="classify", model=model, train=data, dev=data, output=run, **UNMOVED)
    for name in SAVED:
        card = ModelCard.load(run / name / "README.md")
        assert (card.data.pipeline_tag, card.data.base_model) == ("text-classification", None)
        shown, settings = (json.loads(x.content) for x in MarkdownIt().parse(card.text) if x.type == "fence")
        assert shown == labels and settings["lr"] == 1e-12 and "<script" not in MarkdownIt().render(card.text)
        assert (f"| `loss` | {scores['loss']:.4f} |" in card.text) == ("checkpoints" not in name)
        assert not [file for file, x in files_of(run / name).items() if b"private" in x or TEXTS[0].encode() in x]
