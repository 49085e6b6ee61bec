"""`pretrain` and `evaluate` as commands, in this process."""

import json
import math
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForPreTraining, BertForMaskedLM, BertModel, pipeline

from fastbert.cli import main
from fastbert.tasks import pretraining
from tests import DEVICE
from tests.pretraining import small_model
from tests.train.conftest import logged


def evaluate(capsys, *flags):
    capsys.readouterr()
    main(["evaluate", *map(str, flags)])
    return json.loads(capsys.readouterr().out)


def test_a_run_from_scratch_learns_and_leaves_a_stock_model(command, corpus, tmp_path, capsys):
    main(command(model="tiny", steps=30, save_every=10, eval_every=15, eval_count=4096))
    run, (out, err) = tmp_path / "run", capsys.readouterr()
    results = json.loads((run / "results.json").read_text())
    assert json.loads(out) == results and results["mlm_loss"] < math.log(300) - 0.3
    assert "tokens/s" in err and "step 15, held out" in err and "step 0," not in err and "\r" not in err
    steps, losses, mlm, nsp, rates, speeds = zip(
        *logged(run, ("step", "loss", "mlm_loss", "nsp_loss", "lr", "tokens_per_s")), strict=True
    )
    assert steps == tuple(range(1, 31)) and losses[0] == pytest.approx(mlm[0] + nsp[0]) and min(speeds) > 0
    assert rates[:4] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3]) and rates[-1] == pytest.approx(1e-3 / 27)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000000020", "step-000000030"]
    assert len(EventAccumulator(str(run / "tensorboard")).Reload().Scalars("metrics/loss")) == 30
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")

    model, report = AutoModelForPreTraining.from_pretrained(run / "model", output_loading_info=True)
    assert not any(report.values()) and model.dtype == torch.float32
    assert len(pipeline("fill-mask", str(run / "checkpoints/step-000000020/model"))("the [MASK] is")) == 5
    flags = ("--model", run / "model", "--data", corpus, "--seq_len=64", "--split=heldout", "--precision=fp32")
    scores = evaluate(capsys, *flags)
    assert {name: scores[name] for name in results} == pytest.approx(results, rel=1e-5)


def test_the_kernels_follow_the_reference_path(command, tmp_path, monkeypatch, no_pictures):
    size = {"steps": 50} if DEVICE.type == "cuda" else {"steps": 2, "batch_size": 2, "seq_len": 24, "eval_count": 1}
    for backend in ("torch", "triton"):
        monkeypatch.setenv("FASTBERT_BACKEND", backend)
        main(command(backend, dropout=0, **size))
    ours, reference = (torch.tensor(logged(tmp_path / backend)) for backend in ("triton", "torch"))
    torch.testing.assert_close(ours, reference, rtol=1e-4, atol=0)


def test_masked_lm_alone_leaves_the_nsp_head_and_bf16_leaves_fp32_masters(command, start, tmp_path, no_pictures):
    main(command(nsp=False, precision="bf16", steps=2, lr=1e-6))
    before, after = (load_file(folder / "model.safetensors") for folder in (start, tmp_path / "run" / "model"))
    moved = {name: (after[name] - before[name]).abs().max() for name in before}
    assert moved["bert.pooler.dense.weight"] == 0 < moved["bert.encoder.layer.0.output.dense.weight"]
    assert max(moved.values()) < 3e-6


def test_a_second_phase_carries_the_optimizers_state_over(command, tmp_path, no_pictures):
    main(command("first", steps=4, seq_len=32))
    main(command("second", steps=1, model=tmp_path / "first/model", optimizer_from=tmp_path / "first"))
    first, second = tmp_path / "first/checkpoints/step-000000004", tmp_path / "second/checkpoints/step-000000001"
    assert json.loads((second / "state.json").read_text())["counters"]["updates"] == 5
    before, after = (load_file(folder / "variance.safetensors") for folder in (first, second))
    assert all((after[name] >= 0.998 * before[name]).all() for name in before)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": "nowhere"}, "nowhere"),
        ({"step_count": 5}, "--step_count"),
        ({"steps": 0}, "--steps must be above 0"),
        ({"lr": "fast"}, "lr"),
        ({"dropout": 1}, "--dropout must be"),
        ({"decay_share": 0}, "--decay_share must be"),
        ({"zero": 4}, "zero"),
        ({"warmup_steps": 9}, "--warmup_steps 9 is more"),
        ({"zero": 3, "cuda_graphs": True}, "--cuda_graphs cannot capture --zero 3"),
        ({"model": "./tinny"}, "--model ./tinny is no folder"),
        ({"optimizer_from": "nowhere"}, "--optimizer_from nowhere has no usable checkpoint"),
    ],
)
def test_bad_input_is_named_before_training(command, refusal, tmp_path, changes, cause):
    assert cause in refusal(command(**changes))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_another_models_tokenizer_is_refused(command, refusal, start, tmp_path):
    other = shutil.copytree(start, tmp_path / "other")
    (other / "tokenizer.json").write_text((start / "tokenizer.json").read_text().replace('"the":', '"thy":'))
    assert "is not that of --model" in refusal(command(model=other))
    small_model(vocab_size=1000).save_pretrained(tmp_path / "bare")
    assert "300 tokens against 1,000 embeddings" in refusal(command(model=tmp_path / "bare"))


def test_existing_weights_are_scored_before_the_first_step(whole, start, corpus, capsys):
    first = json.loads((whole / "heldout.jsonl").read_text().splitlines()[0])
    flags = ("--data", corpus, "--seq_len=64", "--split=heldout", "--count=4", "--precision=fp32")
    scores = evaluate(capsys, "--model", start, *flags)
    assert first.pop("step") == 0 and first == pytest.approx({name: scores[name] for name in first}, rel=1e-5)


def test_a_pickle_in_a_model_is_not_run(command, refusal, start, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    model = shutil.copytree(start, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "pytorch_model.bin").write_bytes(pickle.dumps(Touch(), protocol=2))
    assert "cannot be read" in refusal(command(model=model)) and not (tmp_path / "touched").exists()


def test_out_of_memory_names_the_flag(command, refusal, monkeypatch):
    monkeypatch.setattr(pretraining.Training, "loss_sums", lambda *_: torch.empty(1 << 50, device=DEVICE))
    assert "out of memory: lower --micro_batch_size" in refusal(command())


def test_evaluate_never_scores_a_random_head(corpus, start, tmp_path, capsys, refusal):
    flags = ["--data", str(corpus), "--seq_len=64"]
    for model_class in (BertForMaskedLM, BertModel):
        model_class.from_pretrained(start).save_pretrained(shutil.copytree(start, tmp_path / model_class.__name__))
    scores = evaluate(capsys, "--model", tmp_path / "BertForMaskedLM", *flags)
    assert set(scores) == {"mlm_loss", "mlm_accuracy", "split"}
    assert "has no masked-LM head" in refusal(["evaluate", "--model", str(tmp_path / "BertModel"), *flags])


def test_published_bert_scores_as_it_should_on_wikipedia(hub, shared_data, tmp_path, capsys):
    model = hub("google-bert/bert-base-uncased")
    main(["prepare", str(shared_data / "enwiki" / "wiki_13"), "--output", str(tmp_path / "wiki"), "--tokenizer", model])
    scores = evaluate(capsys, "--model", model, "--data", tmp_path / "wiki", "--count=48")
    # Three standard errors at this count.
    assert scores["mlm_accuracy"] == pytest.approx(0.60, abs=0.06) and scores["nsp_accuracy"] > 0.87
