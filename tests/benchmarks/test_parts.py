import json
import math

import pytest

from benchmarks import results, timing
from benchmarks.parts import Part, reason
from fastbert.errors import InputError

PARTS = """
import os, time

def rows(then):
    print("noise")
    yield {"value": 1}
    exec(then)
"""


@pytest.fixture
def part(tmp_path, monkeypatch):
    (tmp_path / "made_up.py").write_text(PARTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return lambda then, **labels: Part("made_up:rows", {"kind": "data"} | labels, {"then": then})


def errors(outcomes):
    return [[row.get("error") for row in rows] for rows in outcomes]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_failure_loses_only_the_rest_of_its_part(part, overlap, capfd):
    parts = [part("os.kill(os.getpid(), 9)"), part("raise MemoryError('full')"), Part("absent:rows", {}), part("")]
    found = errors(results.isolated(parts, math.inf, math.inf, overlap))
    assert found == [[None, "killed by SIGKILL"], [None, "MemoryError: full"], ["absent is not installed"], [None]]
    assert capfd.readouterr().out == ""


def test_time_limits(part):
    hanging = [part("time.sleep(600)")] * 2
    assert [rows[-1] for rows in errors(results.isolated(hanging, math.inf, 1, True))] == [
        "stopped at its time limit of 1 s"
    ] * 2
    assert errors(results.isolated(hanging, 1, math.inf, True))[1] == ["not started: the run's time was spent"]


def test_the_file_is_written_as_each_part_finishes(part, tmp_path):
    settings = results.ResultSettings(output=str(tmp_path / "result.json"), isolate=False)
    with pytest.raises(KeyboardInterrupt):
        results.record([part(""), part("raise KeyboardInterrupt")], settings)
    assert json.loads((tmp_path / "result.json").read_text())["rows"] == [{"kind": "data", "value": 1}]


def test_only_our_own_failure_fails_the_command(part, tmp_path):
    settings = results.ResultSettings(output=str(tmp_path / "result.json"), isolate=False)
    results.record([part("1 / 0", system="eager")], settings)
    with pytest.raises(InputError, match="1 of fastbert's own rows failed"):
        results.record([part("1 / 0", system="fastbert")], settings)


def test_a_reason_names_no_folder():
    assert reason(OSError("cannot load /home/me/lib/x.so: 3/4\nmore")) == "OSError: cannot load x.so: 3/4"


def test_no_speed_is_kept_from_the_null_gpu(part, tmp_path, monkeypatch):
    null_gpu = {"device": "null GPU sm_90", "versions": {}, "method": "m"}
    monkeypatch.setattr(timing, "machine", lambda: iter([null_gpu]))
    settings = results.ResultSettings(output=str(tmp_path / "result.json"), isolate=False)
    results.record([part("", kind="step", system="eager", tokens_per_s=5.0)], settings)
    assert json.loads((tmp_path / "result.json").read_text())["rows"] == [{"kind": "rehearsed", "system": "eager"}]
