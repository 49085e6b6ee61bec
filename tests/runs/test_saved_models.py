"""What a saved model's folder holds."""

import pytest

from fastbert.data.tokenizer import load_tokenizer
from fastbert.model import loading
from fastbert.runs.checkpoint import save_model
from tests.families import FAMILIES, family_model


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("head", ["PreTraining", "SequenceClassification"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_files_are_those_that_transformers_saves(bert, tmp_path, family, head):
    name = str(family_model(bert, family))
    config, tokenizer = loading.load_config(name), load_tokenizer(name)
    model, _ = loading.load_model(loading.model_class(config, head), name, config)
    save_model(tmp_path / "ours", model, tokenizer)
    model.save_pretrained(tmp_path / "stock", save_original_format=False)
    tokenizer.save_pretrained(tmp_path / "stock")
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "stock")
