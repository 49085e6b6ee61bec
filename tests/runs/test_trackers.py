"""--report_to, through each tracker's own library, offline."""

import contextlib
import json
import os
import sys
import threading

import psutil
import pytest

from fastbert.cli import main
from fastbert.runs import trackers
from tests.train.conftest import assert_same_run, logged

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment |= {f"WANDB_{kind}_DIR": tmp_path / "wandb" for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (environment | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


def test_mlflow_holds_a_resumed_run_as_one_and_follows_its_variables(command, stop_at, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 120)
    stop_at(command(report_to="mlflow"), 4)
    main(command(report_to="mlflow"))
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("fastbert").experiment_id])
    losses = sorted([point.step, point.value] for point in client.get_metric_history(run.info.run_id, "metrics/loss"))
    assert losses == logged(tmp_path / "run", ("step", "loss"))
    assert (run.info.status, run.data.params["lr"]) == ("FINISHED", "0.001")
    assert run.data.metrics["heldout/mlm_loss"] == json.loads((tmp_path / "run/results.json").read_text())["mlm_loss"]

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment := client.create_experiment("mine"))
    main(command("by experiment", report_to="mlflow", steps=1))
    given = client.create_run(experiment).info.run_id
    client.log_param(given, "lr", "mine")
    monkeypatch.setenv("MLFLOW_RUN_ID", given)
    main(command("by run", report_to="mlflow", steps=2))
    found = {run.info.run_id == given: run.data for run in client.search_runs([experiment])}
    assert (found[False].params["steps"], found[True].params["steps"], found[True].params["lr"]) == ("1", "2", "mine")
    assert [found[True].metrics["metrics/loss"]] == logged(tmp_path / "by run", ["loss"])[-1]


def test_wandb_goes_on_for_a_program_that_was_using_it(command, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for hook in ("exit", "excepthook"):  # wandb replaces them for good.
        monkeypatch.setattr(sys, hook, getattr(sys, hook))
    own = wandb.init(dir=tmp_path / "own")
    try:
        main(command(report_to="wandb", steps=1))
        own.log({"later": 0.123456})
        own.finish()
    finally:
        wandb.teardown()
    assert b"0.123456" in next((tmp_path / "own/wandb").glob("offline-run-*/*.wandb")).read_bytes()


def test_wandb_holds_every_loss_and_leaves_nothing_behind(command, tmp_path):
    def process():
        return dict(os.environ), psutil.Process().children(), sys.exit, sys.excepthook

    pytest.importorskip("wandb")
    before = process()
    main(command(report_to="wandb"))
    assert process() == before
    (stored,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    assert all(repr(loss).encode() in stored.read_bytes() for (loss,) in logged(tmp_path / "run", ["loss"]))


@pytest.mark.parametrize("fault", ["connecting", "sending", "hanging"])
def test_a_broken_tracker_changes_nothing(command, whole, tmp_path, monkeypatch, capsys, fault):
    pytest.importorskip("wandb")
    released = threading.Event()

    @contextlib.contextmanager
    def broken(*_):
        if fault == "connecting":
            raise ConnectionError("no route")
        yield lambda *_: released.wait() if fault == "hanging" else 1 / 0

    monkeypatch.setitem(trackers.CONNECTIONS, "wandb", broken)
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.1)
    main(command(report_to="wandb"))
    released.set()
    assert capsys.readouterr().err.count("--report_to wandb") == 1
    assert_same_run(tmp_path / "run", whole)
