"""Logs to MLflow, configured by the `MLFLOW_*` environment variables."""

import os
import re
from collections.abc import Sequence

from toolkit import Outcome
from toolkit_trackers.tracker import Point, Tracker

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # The default takes minutes; `Feed` retries anyway.
    "MLFLOW_ALLOW_FILE_STORE": "true",  # A folder is used only if the user has named or made one.
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_STATUS = {"completed": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_NOT_IN_A_NAME = re.compile(r"[^\w/ -]")
_LONGEST_VALUE = 6000
_LONGEST_SOURCE = 200


def _metric_name(tag: str) -> str:
    """MLflow takes a name for a path, so `eval/loss` can have nothing under it."""
    if tag.startswith("eval/loss/"):
        source = tag.removeprefix("eval/loss/").replace("/", "_")
        tag = f"eval/loss of {source[-_LONGEST_SOURCE:]}"
    return _NOT_IN_A_NAME.sub("_", tag)


class MLflow(Tracker):
    _id = ""

    def libraries(self) -> list[str]:
        store = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite"
        return ["mlflow", "sqlalchemy", "alembic"] if store.startswith(_DATABASES) else ["mlflow"]

    def open(self, run_id: str | None) -> str:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        self._client = MlflowClient()
        if not self._id:  # Reuse the run of an earlier failed attempt, so as to leave no empty run.
            self._id = run_id if run_id and self._has(run_id) else self._begin(run_id)
        self._client.update_run(self._id, status="RUNNING")
        self._log_settings()
        return self._id

    def send(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        # With the event's own time, a point that is sent twice is the same row.
        metrics = [
            Metric(_metric_name(tag), value, int(point.time * 1000), point.step)
            for point in points
            for tag, value in point.tagged.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATUS[outcome.status])

    def _has(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _begin(self, lost_id: str | None) -> str:
        if lost_id:
            print(f"This MLflow store does not have the run {lost_id}, so it gets a new one.")
        tags = {"toolkit.recipe": self.run.recipe, "toolkit.folder": str(self.run.folder)}
        begun = self._client.create_run(
            self._experiment(), tags=tags, run_name=self.run.folder.name
        )
        return begun.info.run_id

    def _experiment(self) -> str:
        """A deleted experiment takes no runs, and keeps its name until `mlflow gc`."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or self.run.recipe
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            found = self._client.get_experiment(chosen)
            name = found.name
        else:
            found = self._client.get_experiment_by_name(name)
        used, number = name, 1
        while found and found.lifecycle_stage != "active":
            number += 1
            used = f"{name}-{number}"
            found = self._client.get_experiment_by_name(used)
        if used != name:
            print(f"The MLflow experiment {name} was deleted, so this run goes to {used}.")
        return found.experiment_id if found else self._client.create_experiment(used)

    def _log_settings(self) -> None:
        """MLflow parameters are immutable, so a setting changed on resume is logged as a tag."""
        from mlflow.entities import Param, RunTag

        logged = self._client.get_run(self._id).data
        params, tags = [], []
        fields = type(self.run.settings).model_fields
        unset = {name: None for name in fields if fields[name].exclude_if}  # Not in their dump.
        for name, value in (unset | self.run.shareable_settings()).items():
            text = str(value)[:_LONGEST_VALUE]
            if name not in logged.params:
                params.append(Param(name, text))
            elif text != logged.tags.get(f"resumed.{name}", logged.params[name]):
                tags.append(RunTag(f"resumed.{name}", text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
