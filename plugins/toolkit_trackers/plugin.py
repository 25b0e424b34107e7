"""The add-on's hooks. A run that names no tracker imports no tracker library."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from toolkit import Finding, Metrics, Outcome, Run, Settings, UserError, hookimpl
from toolkit_trackers.feed import Feed
from toolkit_trackers.to_mlflow import MLflow
from toolkit_trackers.to_tensorboard import TensorBoard
from toolkit_trackers.to_wandb import WeightsAndBiases
from toolkit_trackers.tracker import Point, Tracker

TOOLKIT_API_VERSION = 1

_TRACKERS: dict[str, type[Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}
_feeds: dict[tuple[Path, str], Feed] = {}


@hookimpl
def register_trackers() -> list[str]:
    return list(_TRACKERS)


@hookimpl
def preflight(run: Run[Settings]) -> list[Finding]:
    findings: list[Finding] = []
    for name in _named(run) if run.settings.node_rank == 0 else ():  # Only node 0 has observers.
        tracker = _TRACKERS[name](run)
        if missing := [library for library in tracker.libraries() if not find_spec(library)]:
            message = f"--report-to {name} needs what is not installed: {', '.join(missing)}."
            fix = "In the toolkit's checkout: pip install -c constraints.txt '.[trackers]'"
            findings.append(Finding("error", "tracker", message, fix))
        else:
            findings += tracker.check()
    return findings


@hookimpl
def on_metrics(run: Run[Settings], metrics: Metrics) -> None:
    _tell(run, lambda feed: feed.add(_point("train", metrics)))


@hookimpl
def on_eval(run: Run[Settings], metrics: Metrics) -> None:
    _tell(run, lambda feed: feed.add(_point("eval", metrics)), Feed.settle)


@hookimpl
def on_checkpoint(run: Run[Settings]) -> None:
    _tell(run, Feed.settle)


@hookimpl
def on_finish(run: Run[Settings], outcome: Outcome) -> None:
    try:
        _tell(run, lambda feed: feed.finish(outcome))
    finally:
        for name in _named(run):
            _feeds.pop((run.folder, name), None)


def _named(run: Run[Settings]) -> list[str]:
    return [name for name in run.trackers if name in _TRACKERS]


def _point(split: Literal["train", "eval"], metrics: Metrics) -> Point:
    values = {
        name: float(value)
        for name, value in metrics.items()
        if name not in ("time", "step", "max_steps") and type(value) in (int, float)
    }
    return Point(split, metrics.step, metrics.get("time") or time.time(), values)


def _tell(run: Run[Settings], *actions: Callable[[Feed], None]) -> None:
    """Applies `actions` to every tracker's feed. One tracker's failure does not stop the rest."""
    problems: list[Finding] = []
    for name in _named(run):
        for action in actions:
            try:
                if (run.folder, name) not in _feeds:
                    _feeds[run.folder, name] = Feed(name, _TRACKERS[name](run))
                action(_feeds[run.folder, name])
            except UserError as error:
                problems += error.findings
            except OSError as error:
                message = f"Cannot write {name}'s state in {run.folder}: {error.strerror}."
                problems.append(Finding("error", "tracker", message, "Free some space."))
    if problems:  # An observer's error is shown as one warning.
        raise UserError("\n".join(problem.message for problem in problems), problems[0].fix)
