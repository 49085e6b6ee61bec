"""What the commands print, and their exit statuses when a stream is lost."""

# ruff: noqa: F811
import json
import os
import platform
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fastbert.cli import COMMANDS, main, parse
from fastbert.keywords import takes
from fastbert.settings import FinetuneSettings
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


def test_flags_keywords_and_a_printed_config_give_the_same_settings(tmp_path, capsys):
    flags = "--task tag --model ./m --train t --output 1 --text 2 --label # --delimiter ~ --no_label -1 --lr 1e-3"
    flags = [*flags.split(), "--epochs=2", "--header=True"]
    wanted = parse(FinetuneSettings, "finetune", flags)
    assert (wanted.model, wanted.text, wanted.label, wanted.delimiter) == ("./m", ["2"], "#", "~")
    keywords = {"task": np.str_("tag"), "model": "./m", "train": [Path("t")], "output": Path("1"), "text": np.int8(2)}
    keywords |= {"label": "#", "delimiter": "~", "no_label": (-1,), "lr": np.float64(1e-3), "epochs": np.int64(2)}
    assert takes(FinetuneSettings)(lambda settings: settings)(**keywords, header=np.True_) == wanted
    assert status(["finetune", *flags, "--print_config"]) is None
    (tmp_path / "c.yaml").write_text(capsys.readouterr().out)
    assert parse(FinetuneSettings, "finetune", [f"--config={tmp_path}/c.yaml"]) == wanted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("embed --model m", "embed needs --data"),
        ("prepare --output o", "prepare needs text"),
        ("embed --model m --data d --layers last", "layers must be a list, each a whole number"),
        ("embed --model m --data d --seq_len long", "seq_len"),
    ],
)
def test_a_wrong_flag_is_named(flags, cause, capsys):
    assert status(flags.split()) == 2 and cause in capsys.readouterr().err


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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_only_the_commands_own_process_keeps_freed_memory(bert):
    script = f"""
import contextlib, sys, numpy, psutil, fastbert, fastbert.cli
def print_kept():
    before = psutil.Process().memory_info().rss
    numpy.ones(200 << 20, numpy.uint8)
    print((psutil.Process().memory_info().rss - before) >> 20)
fastbert.embed(model={str(bert)!r}, data=["cat"])
print_kept()
with contextlib.redirect_stdout(sys.stderr):
    fastbert.cli.run_as_process()
print_kept()
"""
    after_call, after_command = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert after_call < 20 and after_command > 150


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
