"""Tuning with planted timings: which candidate wins, and what becomes of the cache."""

import json
import multiprocessing
import os
import threading
import time

import pytest
import torch
from transformers import BertConfig

from fastbert.cli import main
from fastbert.device import tune
from fastbert.device.work import Work
from fastbert_kernels import EncoderLayer, tuning
from fastbert_kernels.backend import choice
from fastbert_kernels.linear import launch
from tests import DEVICE
from tests.device.test_checks import random_state
from tests.kernels.compare import bounds, randn

# Four that every card is offered. The later, the faster.
TABLE = [
    tuning.Cublas(tuning.Tile(64, 32, 4)),
    tuning.Cublas(tuning.Tile(128, 32, 4)),
    tuning.Fused(tuning.Tile(64, 64, 4, 2), 16, 1),
    tuning.Fused(tuning.Tile(128, 64, 4, 2), 16, 1),
]
NAMES = [str(candidate) for candidate in TABLE]
TOKENS, LONG_RUN = 200, 10**12
CONFIG = BertConfig(hidden_size=16, num_attention_heads=1, intermediate_size=32, vocab_size=50)


@pytest.fixture
def timed(new_start, monkeypatch):
    """The names that each measurement was asked for. Attention is left out, being slow to interpret."""
    asked = []

    def planted(works):
        asked.append(list(works))
        return {name: 1 / (1 + NAMES.index(name)) for name in works}

    monkeypatch.setitem(tuning.GELU, 2, [(candidate, tuning.ANY) for candidate in TABLE])
    monkeypatch.setenv("FASTBERT_ATTENTION", "flash")
    monkeypatch.setattr(tune, "median_seconds", planted)
    monkeypatch.setattr(tune, "_measure_graph_tokens", lambda work: 1)
    return asked


@pytest.fixture
def restart(new_start):
    return new_start


def start(passes=LONG_RUN, tokens=TOKENS):
    return tune.choices_for_run(Work.of(CONFIG, DEVICE, torch.bfloat16, tokens=tokens, longest=20), passes)


def both(name):
    return {"gelu forward": name, "gelu backward": name}


def running(tokens=TOKENS):
    return str(tuning.chosen("gelu forward", torch.bfloat16, (16, 32), tokens, DEVICE))


def test_the_fastest_wins_and_a_second_start_measures_nothing(timed, restart):
    assert running() == NAMES[0]
    before = random_state()
    assert start() == both(NAMES[3]) and timed == [NAMES, NAMES]
    assert random_state() == before and running() == NAMES[3]
    restart()
    assert running() == running(2 * TOKENS) == NAMES[3] and running(8 * TOKENS) == NAMES[0]
    assert start() == start(passes=1) == both(NAMES[3]) and len(timed) == 2


def wrong_tile(out, count):
    out[-1] = 0


def wrong_at_full_size(out, count):
    if count >= TOKENS:
        out[-1] = 0


def does_not_compile(out, count):
    raise RuntimeError("out of resource: shared memory")


def raises_at_full_size(out, count):
    assert count < TOKENS


@pytest.mark.parametrize("fault", [wrong_tile, wrong_at_full_size, does_not_compile, raises_at_full_size])
def test_a_faster_candidate_that_is_wrong_loses(timed, monkeypatch, fault):
    matmul = launch._matmul

    def faulty(kernel, tiling, vector, left, weight, wide, slope):
        matmul(kernel, tiling, vector, left, weight, wide, slope)
        if tiling.fused == TABLE[3]:
            fault(wide[0], len(left))

    monkeypatch.setattr(launch, "_matmul", faulty)
    assert start() == both(NAMES[2]) and timed == [NAMES[:3], NAMES[:3]]


def test_a_short_run_and_a_forced_backend_measure_nothing(timed, monkeypatch):
    assert start(passes=1000) == both(NAMES[0])
    monkeypatch.setattr("fastbert.device.checks.choice", choice)
    assert start() == both(NAMES[0])
    monkeypatch.setenv("FASTBERT_BACKEND", "torch")
    assert start() == {} and not timed


def test_the_matmul_order_beats_the_cache_and_a_pin(timed, monkeypatch):
    monkeypatch.setenv("FASTBERT_MATMUL", "cublas")
    assert start() == both(NAMES[1])
    with tuning.pinned(both(NAMES[3])):
        assert running() == NAMES[0]
    monkeypatch.setenv("FASTBERT_MATMUL", "triton")
    assert running() == NAMES[2]
    monkeypatch.setenv("FASTBERT_MATMUL", "auto")
    assert running() == NAMES[0]


@pytest.fixture
def quick(timed, monkeypatch):
    """Runs no kernel, for tests of the cache alone."""
    monkeypatch.setattr(tune, "_time_candidates", lambda work, problem: tune.median_seconds(dict.fromkeys(NAMES)))
    return timed


def test_pinned_choices_hold_in_every_thread_whatever_the_cache_learns(quick):
    seen = []
    with tuning.pinned(json.loads(json.dumps(start(passes=1)))):
        assert start() == both(NAMES[3])
        thread = threading.Thread(target=lambda: seen.append(running()))
        thread.start()
        thread.join()
    with tuning.pinned(both("a candidate of another card")):
        seen.append(running())
    assert seen == [NAMES[0], NAMES[0]] and running() == NAMES[3]


@pytest.mark.parametrize("damage", [b"", b'{"gelu', b"\xff\xfe\x00", b"[1]", "null", '["x"]', '"unknown"'])
def test_a_damaged_cache_is_measured_again(quick, restart, damage):
    start()
    path = tuning.cache_path(DEVICE)
    entries = json.loads(path.read_bytes())
    path.write_bytes(
        damage if type(damage) is bytes else json.dumps(dict.fromkeys(entries, json.loads(damage))).encode()
    )
    restart()
    assert running() == NAMES[0] and start() == both(NAMES[3])
    assert json.loads(path.read_bytes()) == entries


def test_a_cache_that_cannot_be_written(quick, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTBERT_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("fastbert.device.checks.log.warning", lambda text, error: warned.append(text % error))
    warned = []
    assert start() == start() == both(NAMES[3]) and len(quick) == 2
    assert len(warned) == 1 and "FASTBERT_CACHE" in warned[0]


def test_another_card_or_version_has_another_file(monkeypatch):
    paths = {tuning.cache_path(DEVICE)}
    for target, value in [
        ("torch.__version__", "9.9"),
        ("triton.__version__", "9.9"),
        ("fastbert_kernels.tuning._source_digest", lambda: "edited"),
        ("fastbert_kernels.tuning.card", lambda _: tuning.Card("../A100", 80, 108)),
    ]:
        monkeypatch.setattr(target, value)
        paths.add(tuning.cache_path(DEVICE))
    assert len(paths) == 5 and len({path.parent for path in paths}) == 1


@pytest.mark.skipif(DEVICE.type == "cuda", reason="CUDA does not survive a fork")
def test_of_eight_ranks_one_measures_and_all_agree(quick, monkeypatch):
    context, measure = multiprocessing.get_context("fork"), tune._time_candidates
    barrier, answers = context.Barrier(8), context.Queue()
    monkeypatch.setattr(tune, "_time_candidates", lambda *arguments: time.sleep(0.1) or measure(*arguments))

    def rank():
        barrier.wait()
        answers.put((start(), len(quick)))

    ranks = [context.Process(target=rank) for _ in range(8)]
    for process in ranks:
        process.start()
    choices, measurements = zip(*(answers.get(timeout=60) for _ in ranks), strict=True)
    for process in ranks:
        process.join()
    assert list(choices) == [both(NAMES[3])] * 8 and sorted(measurements) == [0] * 7 + [2]
    assert sorted(name.rpartition(".")[2] for name in os.listdir(tuning.cache_path(DEVICE).parent))[0] == "json"


def test_graph_tokens_by_the_size_of_the_card_and_the_model(restart, monkeypatch):
    cuda, base = torch.device("cuda"), BertConfig()
    monkeypatch.setattr(tuning, "card", lambda _: tuning.Card("H100", 90, 132))
    assert tune.graph_tokens(Work.of(base, cuda, torch.bfloat16)) == 6000
    assert tune.graph_tokens(Work.of(CONFIG, cuda, torch.bfloat16)) > 30_000
    assert tune.graph_tokens(Work.of(base, torch.device("cpu"), torch.float32)) == 0
    monkeypatch.setattr(tuning, "card", lambda _: tuning.Card("RTX 4090", 89, 128))
    assert 600 < tune.graph_tokens(Work.of(base, cuda, torch.bfloat16)) < 1500


def test_what_is_tuned_is_what_a_layer_looks_up(monkeypatch):
    asked = []
    monkeypatch.setenv("FASTBERT_BACKEND", "triton")
    monkeypatch.setattr(tuning, "measured", lambda problem, device: asked.append(problem))
    tuning._choices_changed()
    work = Work.of(CONFIG, DEVICE, torch.bfloat16, tokens=20, sequences=2, longest=10)
    EncoderLayer(16, 1, 32).to(DEVICE, torch.bfloat16)(randn(20, 16).bfloat16(), bounds([10, 10]), 10).sum().backward()
    assert set(asked) == set(work.problems())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="needs no GPU")
def test_the_command_with_no_gpu(capsys):
    with pytest.raises(SystemExit):
        main(["tune"])
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command(restart, monkeypatch, tmp_path, capsys):
    for table in (tuning.ATTENTION_FORWARD, tuning.ATTENTION_BACKWARD):
        monkeypatch.setitem(table, (2, 64), [entry for entry in table[2, 64] if 80 in entry[1] and 90 in entry[1]][:1])
    monkeypatch.setitem(tuning.GELU, 2, tuning.GELU[2][:3:2])
    for name, value in {"ROUNDS": 1, "FILLING_TOKENS": 1}.items():
        monkeypatch.setattr(tune, name, value)
    CONFIG.save_pretrained(tmp_path)
    command = ["tune", "--model", str(tmp_path), "--seq_len", "16", "--batch_size", "2"]
    main(command)
    first = capsys.readouterr().out
    assert first.count("  * ") == 4 and "failed" not in first and "1.00x" in first
    restart()
    monkeypatch.setattr(tune, "median_seconds", lambda works: pytest.fail("measured again"))
    main(command)
    second = capsys.readouterr().out
    assert second.count("from the cache") == 4 and second.splitlines()[-2:] == first.splitlines()[-2:]
