"""A resume after the tracker's run or experiment was deleted."""

from pathlib import Path

import pytest

from toolkit import Run, Settings
from toolkit_trackers.to_mlflow import MLflow
from toolkit_trackers.to_wandb import WeightsAndBiases
from toolkit_trackers.tracker import Point

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("by_id", [False, True])
def test_a_deleted_mlflow_experiment_stays_deleted_and_the_run_goes_on(monkeypatch, by_id):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("store").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # A new database takes seconds.
    from mlflow import MlflowClient

    run, client = Run("demo", Settings(output_dir=".")), MlflowClient()
    first = MLflow(run).open(None)
    deleted = client.get_run(first).info.experiment_id
    client.delete_experiment(deleted)
    if by_id:
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", deleted)

    tracker = MLflow(run)
    second = tracker.open(first)
    tracker.send([Point("train", 4, 1e9, {"loss": 2.5})])
    found = client.get_run(second)
    assert found.data.metrics == {"train/loss": 2.5}
    assert client.get_experiment(found.info.experiment_id).name == "demo-2"
    assert client.get_experiment(deleted).lifecycle_stage == "deleted"
    assert MLflow(run).open(second) == second


def test_a_deleted_wandb_run_gets_a_new_id_and_an_outage_does_not(monkeypatch):
    import wandb

    def init(id, **_):
        if id == "gone":
            raise wandb.CommError("run gone was previously created and deleted; try a new run id")
        if id == "kept":
            raise wandb.CommError("Timed out while retrying: HTTP 503")
        return offline(id=id, mode="disabled")

    offline = wandb.init
    monkeypatch.setattr(wandb, "init", init)
    tracker = WeightsAndBiases(Run("demo", Settings(output_dir=".")))
    assert tracker.open("gone") not in ("gone", None)
    with pytest.raises(wandb.CommError, match="503"):
        tracker.open("kept")
