"""`embed`, against transformers and sentence-transformers on the same folder."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests import labelled_files as files
from tests.families import FAMILIES, family_model
from tests.finetuning import embed, refused

TEXTS = [" ".join(files.WORDS[number % 7 : 8 + number % 11]).title() for number in range(70)]


def stock_vectors(folder, layers):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(TEXTS, padding=True, truncation=True, max_length=64, return_tensors="pt")
    states = hf.AutoModel.from_pretrained(folder)(**inputs, output_hidden_states=True).hidden_states
    hidden, real = torch.cat([states[layer] for layer in layers], 2).detach(), inputs["attention_mask"].bool()
    mean = (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    return {"mean": mean, "cls": torch.nn.functional.normalize(hidden[:, 0]), "tokens": hidden[real]}, tokenizer


@pytest.mark.parametrize("layers", [[-1], [0, -1, 1]])
@pytest.mark.parametrize("pooling", ["mean", "cls", "tokens"])
def test_vectors_match(bert, tmp_path, pooling, layers):
    flags = {"model": bert, "data": TEXTS, "output": tmp_path / "v.npy"}
    found, (wanted, tokenizer) = (
        embed(**flags, pooling=pooling, layers=layers, normalize=pooling == "cls"),
        stock_vectors(bert, layers),
    )
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), wanted[pooling], atol=1e-4)
    np.testing.assert_allclose(found, wanted[pooling], atol=1e-4)
    if pooling == "tokens":
        *_, last = map(json.loads, (tmp_path / "v.tokens.jsonl").read_text().splitlines())
        tokens = tokenizer(TEXTS[-1]).tokens()
        assert last == {"row": 69, "start": len(found) - len(tokens), "end": len(found), "tokens": tokens}


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_each_family_matches(bert, family):
    folder = family_model(bert, family)
    np.testing.assert_allclose(
        embed(model=folder, data=TEXTS, seq_len=64), stock_vectors(folder, [-1])[0]["mean"], atol=1e-4
    )


def sentence_model(encoder, folder, pooling, *after, **options):
    transformer = modules.Transformer(str(encoder), max_seq_length=12)
    pool = modules.Pooling(transformer.get_embedding_dimension(), pooling)
    SentenceTransformer(modules=[transformer, pool, *after], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return folder


def assert_as_sentence_transformers(model, texts=TEXTS):
    wanted = SentenceTransformer(str(model), device="cpu").encode(texts)
    np.testing.assert_allclose(embed(model=model, data=texts), wanted, atol=1e-5)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_a_sentence_transformers_folder_is_followed(bert, tmp_path, pooling):
    after = {"mean": [modules.Normalize()], "cls": [modules.Dense(32, 8), modules.Normalize()], "max": []}[pooling]
    options = {"prompts": {"q": "who is "}, "default_prompt_name": "q", "truncate_dim": 6} if pooling == "cls" else {}
    assert_as_sentence_transformers(sentence_model(bert, tmp_path, pooling, *after, **options))


def test_its_older_layout_is_followed_and_flags_overrule_it(bert, tmp_path):
    encoder = family_model(bert, "roberta")
    shutil.copytree(encoder, tmp_path / "0_Transformer")
    (tmp_path / "1_Pooling").mkdir()
    kinds = ["Transformer", "Pooling", "Normalize"]
    listed = [
        {"name": str(n), "path": f"{n}_{x}", "type": f"sentence_transformers.models.{x}"} for n, x in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (tmp_path / "0_Transformer/sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    assert_as_sentence_transformers(tmp_path)
    plain = embed(model=encoder, data=["the cat sat " * 9], pooling="cls")
    for flags in ({"normalize": False}, {"pooling": "cls"}):
        np.testing.assert_allclose(embed(model=tmp_path, data=["the cat sat " * 9], seq_len=64, **flags), plain)


def test_a_module_that_cannot_be_followed_is_refused(bert, tmp_path):
    with refused("has weightedmean pooling, which `embed` cannot follow"):
        embed(model=sentence_model(bert, tmp_path / "a", "weightedmean"), data=TEXTS)
    with refused("has a LayerNorm module"):
        embed(model=sentence_model(bert, tmp_path / "b", "mean", modules.LayerNorm(32)), data=TEXTS)
    assert embed(model=tmp_path / "b", data=TEXTS, pooling="mean").shape == (70, 32)
    (tmp_path / "b/modules.json").write_text("[{")
    with refused("files are damaged"):
        embed(model=tmp_path / "b", data=TEXTS)


def test_a_model_on_the_hub_is_followed(hub):
    assert_as_sentence_transformers(hub("sentence-transformers/all-MiniLM-L6-v2"), ["A cat sat.", "So long. " * 100])


def test_a_bad_flag_is_named_and_so_are_unknown_tokens(bert, save, tmp_path, caplog):
    flags = {"model": bert, "data": ["zebra cat"], "output": tmp_path / "v.npy"}
    for changes, cause in [
        ({"layers": 3}, "has 2 layers"),
        ({"output": tmp_path / "v.csv"}, "must end in .npy"),
        ({"data": save("empty.txt", "")}, "holds no examples"),
    ]:
        with refused(cause):
            embed(**flags | changes)
    assert not (tmp_path / "v.npy").exists()
    embed(**flags)
    assert "50% of the tokens of --data" in caplog.text
