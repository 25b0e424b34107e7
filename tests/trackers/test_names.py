from pathlib import Path

import pytest

from toolkit import Run, Settings
from toolkit_trackers.to_mlflow import MLflow
from toolkit_trackers.tracker import Point


@pytest.mark.slow
def test_mlflow_takes_the_loss_of_a_source_with_any_name(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("store").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    tracker = MLflow(Run("demo", Settings(output_dir=".")))
    run_id = tracker.open(None)
    losses = {"loss": 1.0, "loss//data/../shards/": 2.0, f"loss/{'x' * 300}.jsonl": 3.0}
    tracker.send([Point("eval", 4, 1e9, losses)])
    assert MlflowClient().get_run(run_id).data.metrics == {
        "eval/loss": 1,
        "eval/loss of _data____shards_": 2,
        f"eval/loss of {'x' * 194}_jsonl": 3,
    }
