import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastbert
from tests.hf.models import assert_same, batch, matmul_rows, pair, trainer

pytestmark = pytest.mark.usefixtures("lone_process")


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForSequenceClassification", "BertForTokenClassification"])
def test_trainer_accumulates_to_the_step_of_a_whole_batch_and_evaluates(name, tmp_path):
    stock, fused = pair(name)
    whole = trainer(stock, name, tmp_path, per_device_train_batch_size=4)
    parts = trainer(fused, name, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    before = whole.evaluate()["eval_loss"]
    assert parts.train().training_loss == pytest.approx(whole.train().training_loss)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    ours, theirs = (each.predict(each.eval_dataset) for each in (parts, whole))
    assert ours.predictions.shape == theirs.predictions.shape
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-5) != before


@pytest.mark.parametrize("size", [1, 2])
def test_an_evaluation_batch_with_no_label_does_not_lower_the_loss(size, tmp_path):
    def evaluate(model):
        run = trainer(model, "BertForMaskedLM", tmp_path, per_device_eval_batch_size=size)
        for example in run.eval_dataset[:2]:
            example["labels"].fill_(-100)
        return run.evaluate()["eval_loss"]

    expected, found = map(evaluate, pair("BertForMaskedLM"))
    assert found == pytest.approx(expected, nan_ok=True)


def test_lora_on_roberta_still_skips_padding():
    import peft

    inputs = batch()
    model = peft.get_peft_model(pair("RobertaForSequenceClassification")[1], peft.LoraConfig(task_type="SEQ_CLS"))
    assert matmul_rows(lambda: model(**inputs)) == inputs["attention_mask"].sum() + 4


def test_accelerate():
    from accelerate import Accelerator

    (stock, fused), inputs = pair(), batch()
    accelerator = Accelerator(mixed_precision="bf16")
    loss = accelerator.prepare(fused)(**inputs).loss
    accelerator.backward(loss)
    expected = accelerator.prepare(stock)(**inputs).loss
    accelerator.backward(expected)
    ours, theirs = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (fused, stock))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    assert_same(*(accelerator.unwrap_model(model, keep_fp32_wrapper=False) for model in (stock, fused)), inputs)


@pytest.mark.parametrize("targets", [None, ["dense", "key", "word_embeddings"]], ids=["default", "others"])
def test_lora(backend, targets):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        options = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, target_modules=targets)
        return peft.get_peft_model(model, options)

    stock, fused = map(adapted, pair())
    assert_same(stock, fused, batch(mask="mixed"))
    assert all(p.grad is not None for name, p in fused.named_parameters() if "lora" in name)


def test_lora_that_is_fused_afterwards_and_merged():
    import peft

    options = peft.LoraConfig(task_type="TOKEN_CLS", r=2, init_lora_weights=False)
    model, inputs = (
        peft.get_peft_model(pair("BertForTokenClassification")[0], options),
        batch("BertForTokenClassification"),
    )
    expected = model(**inputs).loss
    torch.testing.assert_close(fastbert.fuse(model)(**inputs).loss, expected)
    torch.testing.assert_close(model.merge_and_unload()(**inputs).loss, expected)


def test_ddp_and_trainers_deepspeed_on_two_ranks(tmp_path):
    def start(rank):
        ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        environment = (
            os.environ | ranks | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "FASTBERT_BACKEND": "torch"}
        )
        command = [sys.executable, "-m", "tests.hf.two_ranks", tmp_path]
        return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2])

    ranks = [start(0), start(1)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
