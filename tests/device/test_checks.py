import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import fastbert
from fastbert.cli import main
from fastbert.device import checks, work
from fastbert.device.comparisons import Comparisons
from fastbert.device.work import LayerShape, Work
from fastbert.errors import InputError
from fastbert_kernels import tuning
from fastbert_kernels.linear import launch
from tests import DEVICE
from tests.device.faults import FAULTS, plant
from tests.pretraining import small_model

SMALL = Work(DEVICE, torch.bfloat16, shape=LayerShape(16, 1, 32), embedding=16, vocabulary=50, tokens=20, longest=9)


def printed(capsys):
    return dict(re.findall(r"^(.+?) +(ok|FAILED):", capsys.readouterr().out, re.MULTILINE))


@pytest.fixture
def small_doctor(monkeypatch):
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setattr(work, "Work", lambda *_, **__: SMALL)


def test_every_kernel_passes(small_doctor, capsys):
    main(["doctor"])
    assert list(printed(capsys).values()) == ["ok"] * 8


@pytest.mark.parametrize("fault", [lambda out: out * 1.05, lambda out: out * torch.nan, lambda out: 1 / 0])
def test_a_wrong_kernel_is_named(small_doctor, monkeypatch, capsys, fault):
    kernel = (ops := sys.modules["fastbert_kernels"]).add_layer_norm
    monkeypatch.setattr(ops, "add_layer_norm", lambda *x, **options: fault(kernel(*x, **options)))
    monkeypatch.setattr(Comparisons, "all", lambda own: {"layer norm": own.layer_norm})
    with pytest.raises(SystemExit):
        main(["doctor"])
    assert printed(capsys) == {"layer norm": "FAILED"}


def test_with_no_kernels_it_says_that_none_was_checked(monkeypatch, capsys):
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    main(["doctor"])
    out = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in out and "not checked" in out and "ok:" not in out


def test_a_mistyped_backend(monkeypatch, capsys):
    monkeypatch.setenv("FASTBERT_BACKEND", "cuda")
    with pytest.raises(SystemExit):
        main(["doctor"])
    assert "FASTBERT_BACKEND is 'cuda'" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="needs a CUDA torch with no driver")
def test_a_gpu_whose_driver_is_too_old_stops_the_job(tmp_path):
    """NVML sees the GPU, and CUDA does not."""
    source = "int nvmlInit() { return 0; } int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }"
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    script = "from fastbert.train.ranks import join_ranks; from fastbert.cli import main\n"
    script += "try: join_ranks()\nexcept Exception as error: print(repr(error))\nmain(['doctor'])"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and done.stdout.startswith("InputError") and "Traceback" not in done.stderr
    assert re.search(r"there is a GPU.*driver 5\d\d or later, or a torch built for", done.stderr)


def test_the_work_of_other_families():
    distilbert = transformers.DistilBertConfig(hidden_dim=100, attention_dropout=0.0)
    assert Work.of(distilbert, DEVICE, torch.half)[3:8] == ((768, 12, 100), 768, 30_522, 0.1, 0.0)
    assert Work.of(transformers.ElectraConfig(), DEVICE, torch.half)[3:8] == ((256, 4, 1024), 128, 30_522, 0.1, 0.1)


@pytest.fixture
def start(new_start, monkeypatch):
    """A job's start in a new process. It gives the checks that ran, of those that are quick to interpret."""
    every, ran = Comparisons.all, []

    def some(own):
        names = [name for name in every(own) if name in ("gelu", "adamw", "lamb")]
        return {name: lambda name=name: ran.append(name) or every(own)[name]() for name in names}

    def start(**changes):
        new_start()
        ran.clear()
        checks.require_checked_kernels(SMALL._replace(**{"optimizers": ("adamw",)} | changes))
        return ran

    monkeypatch.setattr(Comparisons, "all", some)
    return start


def random_state():
    return [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


def test_a_job_checks_what_it_needs_once_and_leaves_no_trace(start):
    before = random_state(), dict(os.environ), torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.float16):
        assert start() == ["gelu", "adamw"]
    assert (random_state(), dict(os.environ), True) == before
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    assert start() == start(tokens=25) == []
    assert start(optimizers=("lamb",)) == ["lamb"]
    for change in ({"shape": LayerShape(16, 1, 48)}, {"tokens": 100}, {"longest": 200}):
        assert "gelu" in start(**change)
    with tuning.pinned({"gelu forward": str(tuning.GELU[2][1][0])}):
        assert "gelu" in start()


def test_a_fault_stops_every_start_until_it_is_mended(start, monkeypatch, tmp_path):
    with monkeypatch.context() as faulty:
        plant(FAULTS["step 2% long"], faulty, tmp_path)
        for _ in range(2):
            with pytest.raises(InputError, match=r"adamw: relative error.*FASTBERT_BACKEND=torch"):
                start()
    assert start() == ["adamw"]


def test_where_a_candidate_fails_and_another_passes_the_other_runs(start, monkeypatch, caplog):
    first, second = (str(candidate) for candidate, _ in tuning.GELU[2][:2])
    sound = launch.launch

    def faulty(kernel, grid, *arguments, **options):
        sound(kernel, grid, *arguments, **options)
        if kernel is launch.kernels.gelu_forward_kernel and options["ROWS"] == 8:
            arguments[1].mul_(1.25)

    monkeypatch.setattr(launch, "launch", faulty)
    with tuning.pinned({"gelu forward": first}):
        start()
        assert str(tuning.chosen("gelu forward", torch.bfloat16, (16, 32), 20, DEVICE)) == second
    assert re.search(f"gelu forward `{first}` failed its check.*`{second}` runs in its place", caplog.text)


def test_a_matmul_that_adds_its_parts_in_bf16_fails_no_kernel(new_start, monkeypatch):
    """As cuBLAS does on an RTX 4090 for a long sum over a round vocabulary, unless it is told not to."""
    whole = torch.mm

    def in_parts(left, right, out=None):
        may_round = torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        if out is None or left.shape[1] < 1000 or not may_round:
            return whole(left, right, out=out)
        return out.copy_(sum(map(whole, left.chunk(64, 1), right.chunk(64))))

    monkeypatch.setattr(torch, "mm", in_parts)
    softmax = SMALL._replace(vocabulary=4090, tokens=8)
    assert any(ours > 3 * theirs > 0 for ours, theirs in Comparisons(softmax).softmax())
    assert checks.verdict(softmax, "masked-LM softmax", {}).passed


@pytest.mark.parametrize("forced", ["triton", "torch"])
def test_a_forced_backend_skips_the_checks(monkeypatch, forced):
    monkeypatch.setenv("FASTBERT_BACKEND", forced)
    monkeypatch.setattr(checks, "Comparisons", lambda *_: pytest.fail("checked"))
    checks.require_checked_kernels(SMALL)


# Wide rows make the norm's loops repeat soonest, and one head keeps attention quick.
LONG = SMALL._replace(shape=LayerShape(64, 1, 64), embedding=64, tokens=300, longest=300, optimizers=("adamw",))
WIDE = LONG._replace(shape=LayerShape(2048, 16, 64), tokens=32_768)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_the_check_of_a_job_that_it_would_harm(name, new_start, monkeypatch, tmp_path):
    fault = FAULTS[name]
    job = (WIDE if "forget" in name else LONG)._replace(training=not fault.harms_inference)
    assert checks.verdict(job, fault.check, {}).passed
    plant(fault, monkeypatch, tmp_path)
    assert re.match("relative error", (found := checks.verdict(job, fault.check, {})).detail) and not found.passed


def saved_model(folder):
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    config = small_model(num_hidden_layers=1).config
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


def dropped_in(folder, grad):
    with torch.set_grad_enabled(grad):
        return fastbert.AutoModel.from_pretrained(folder).cuda()(torch.tensor([[2, 5, 3]], device="cuda"))


ROWS = [{"text": "a b", "label": "LABEL_0"}, {"text": "b", "label": "LABEL_1"}]
JOBS = {
    "embed": lambda folder: fastbert.embed(model=folder, data=["a b"]),
    "predict": lambda folder: fastbert.predict(model=folder, data=["a b"]),
    "evaluate": lambda folder: fastbert.evaluate(model=folder, data=ROWS),
    "finetune": lambda folder: fastbert.finetune(
        task="classify", model=folder, train=ROWS, dev="none", seq_len=16, output=folder / "run"
    ),
    "drop-in inference": lambda folder: dropped_in(folder, grad=False),
    "drop-in training": lambda folder: dropped_in(folder, grad=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("job", JOBS)
def test_every_interface_checks(job, new_start, monkeypatch, tmp_path):
    plant(FAULTS["norm 2% high"], monkeypatch, tmp_path)
    with pytest.raises(InputError, match=r"kernels failed their check.*layer norm"):
        JOBS[job](saved_model(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_check_may_come_inside_a_users_checkpoint_and_autocast(reentrant, new_start):
    model = fastbert.fuse(small_model(num_hidden_layers=1).bert).cuda()
    x = torch.randn(1, 3, 32, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        out = checkpoint(lambda x: model(inputs_embeds=x).pooler_output, x, use_reentrant=reentrant)
    out.sum().backward()
    assert x.grad.any() and any("whole layers" in key for key in tuning.remembered(x.device))
