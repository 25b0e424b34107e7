"""A worker of a recipe that has its own trainer: calls `run_trainer`, and agrees on the ending."""

import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from toolkit.plugins.hooks import Hooks
from toolkit.runs.control import Control, Stop
from toolkit.runs.events import EXITED, Outcome, append_event
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.support import files
from toolkit.support.findings import UserError
from toolkit.support.redaction import redact_texts
from toolkit.training.task import Worker

_POLL_SECONDS = 0.1


def run_trainer(
    run: Run[Settings],
    worker: Worker,
    hooks: Hooks,
    control: Control,
    stop_request: Callable[[], Stop | None],
    progress: Callable[[], None],
) -> None:
    """Returns once the finish event is written, since every node's driver then looks for it."""
    stopped, finished = control.endings / "stopped", control.endings / "finished"

    def emit(event: Mapping[str, Any]) -> None:
        if worker.rank == 0:
            append_event(run.folder, **redact_texts(dict(event)))

    def reason_to_stop() -> str | None:
        """A request that reaches one worker is passed on to the rest, on every node."""
        if stopped.exists():
            return stopped.read_text()
        if why := stop_request():
            files.write_text(stopped, why.reason)
        return why.reason if why else None

    step = run.resume.step if run.resume else 0
    emit({"event": "start", "step": step, "world_size": worker.world_size})
    outcome = hooks.call.run_trainer(
        run=run, worker=worker, emit=emit, progress=progress, stop_request=reason_to_stop
    )
    if not isinstance(outcome, Outcome):
        message = f"No plugin's run_trainer returned a toolkit.Outcome for {run.recipe}."
        raise UserError(message, "Implement run_trainer, or leave the settings' uses_loop True.")
    if outcome.status == "failed":
        raise UserError(outcome.reason, code="worker")
    files.write_json(control.endings / f"outcome-{worker.rank}.json", asdict(outcome))
    # Fewer than --nproc where a worker's trainer starts the node's ranks itself.
    count = run.settings.nnodes * int(os.environ.get("LOCAL_WORLD_SIZE", run.settings.nproc))
    while not (finished.exists() or control.failures()):
        if worker.rank == 0 and len(paths := [*control.endings.glob("outcome-*.json")]) == count:
            emit({"event": "finish", **asdict(_of_all(paths))})
            return finished.touch()
        time.sleep(_POLL_SECONDS)
    return None


def _of_all(paths: list[Path]) -> Outcome:
    outcomes = [Outcome.of(json.loads(path.read_bytes())) for path in sorted(paths)]
    step = max(outcome.step for outcome in outcomes)
    reasons = [outcome.reason for outcome in outcomes if outcome.status == "stopped"]
    return Outcome("stopped", step, reasons[0]) if reasons else Outcome("completed", step, EXITED)
