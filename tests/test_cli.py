"""What the commands print, and their exit statuses when a stream is lost."""

# ruff: noqa: F811
import json
import os
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from fastbert.cli import COMMANDS, main
from tests.finetuning import arguments, bert, tuned  # noqa: F401


@contextmanager
def broken(monkeypatch, *names):
    """Makes each of those streams a pipe whose reader has left."""
    with suppress(BrokenPipeError), ExitStack() as pipes, monkeypatch.context() as patch:
        for name in names:
            reading, writing = os.pipe()
            os.close(reading)
            patch.setattr(sys, name, pipes.enter_context(open(writing, "w", buffering=1)))
        yield


def status(*arguments, **options):
    try:
        main(*arguments, **options)
    except SystemExit as stop:
        return stop.code
    except OSError as error:
        return error
    return 0


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    assert status([command, "--help"]) == 0 and f"fastbert {command}" in capsys.readouterr().out


def test_results_go_to_standard_output(tuned, tmp_path, capsys):
    done, flags = tuned("regress"), {"precision": "fp32"}
    (tmp_path / "c.yaml").write_text(f"data: {done.dev}\nmodel: {done.model}\n")
    capsys.readouterr()
    main(arguments("evaluate", config=tmp_path / "c.yaml", **flags))
    assert json.loads(capsys.readouterr().out) == pytest.approx(done.results)
    flags |= {"model": done.model, "data": [done.dev, done.flags["train"]]}
    main(arguments("embed", **flags, output=tmp_path / "v.npy"))
    main(arguments("predict", **flags, output=tmp_path / "a.jsonl"))
    assert json.loads(capsys.readouterr().out) == {"rows": 357, "width": 32}
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[-1])["row"] == 356
    assert status(arguments("predict", **flags)) == 2 and "--output is needed" in capsys.readouterr().err


def test_a_librarys_chatter_stays_off_standard_output(monkeypatch, capsys):
    monkeypatch.setattr("fastbert.api.evaluate", lambda **_: print("a warning") or {"f1": 1})
    main(arguments("evaluate", model="m", data="d"))
    assert capsys.readouterr() == ('{"f1": 1}\n', "a warning\n")


def test_training_outlives_its_readers(tuned, tmp_path, monkeypatch):
    command = arguments("finetune", **tuned("regress").flags | {"steps": 2, "output": tmp_path / "run"})
    with broken(monkeypatch, "stdout", "stderr"):
        found = status(command)
    assert found == 0 and (tmp_path / "run/model/model.safetensors").exists()


def test_a_failure_stays_one_with_nobody_to_tell(monkeypatch, capsys):
    command = arguments("evaluate", model="absent", data="absent.csv")
    with broken(monkeypatch, "stderr"):
        found = status(command)
    monkeypatch.setattr(sys, "stderr", None)
    assert (found, status(command), capsys.readouterr().out) == (2, 2, "")


def test_work_that_a_broken_pipe_cuts_short_is_no_success(monkeypatch):
    @dataclass
    class Settings:
        pass

    command = SimpleNamespace(Settings=Settings, run=lambda _: print("first of many"))
    with broken(monkeypatch, "stdout"):
        found = status(["doctor"], find=lambda _: command)
    assert found == 141
