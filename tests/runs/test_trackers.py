"""--report_to, through each tracker's own library, offline."""

import contextlib
import json
import threading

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


def test_mlflow_holds_a_resumed_run_as_one(command, stop_at, tmp_path, monkeypatch):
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


def test_wandb_holds_every_loss(command, tmp_path):
    wandb = pytest.importorskip("wandb")
    main(command(report_to="wandb"))
    wandb.teardown()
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
