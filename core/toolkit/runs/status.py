"""The state of a run, as any terminal can read it from the folder."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from toolkit.runs import presence, slurm_job
from toolkit.runs.best import Best
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.control import Control
from toolkit.runs.events import Event, EventReader
from toolkit.runs.folder import EVENTS_FILE, RUN_FILE
from toolkit.runs.run import read_run_file
from toolkit.support.findings import UserError

State = Literal[
    "queued", "starting", "running", "stopping", "completed", "stopped", "failed", "dead"
]
_JOB_STATES: dict[str, State] = {"RUNNING": "starting", slurm_job.ENDING: "stopping"}
_TAIL_BYTES = 2**17


@dataclass(frozen=True)
class Status:
    """What `toolkit status --json` prints. What is not known is None.

    Attributes:
        folder: The run folder.
        state: Such as "running" or "completed". "dead" means that it ended with no record.
        live: Whether any of its processes, or its Slurm job, exists.
        reason: Why it stopped, failed or is queued.
        recipe: The recipe's name.
        step: The last step that was logged.
        max_steps: The run's length.
        loss: The last training loss.
        checkpoint_step: The step of the newest checkpoint.
        updated: The Unix time of its last event.
        host: Where its driver runs.
        pid: The driver's process id.
        slurm_job: The id of its queued or running job.
        best_step: The step of the checkpoint with the lowest held-out loss.
        best_loss: That checkpoint's held-out loss.
    """

    folder: str
    state: State
    live: bool
    reason: str | None
    recipe: str | None
    step: int | None
    max_steps: int | None
    loss: float | None
    checkpoint_step: int | None
    updated: float
    host: str | None
    pid: int | None
    slurm_job: str | None
    best_step: int | None = None
    best_loss: float | None = None


def node_controls(folder: Path) -> list[Control]:
    numbers = (path.name.removeprefix("node-") for path in folder.glob(".control/node-*"))
    return [Control(folder, node) for node in sorted(int(n) for n in numbers if n.isdecimal())]


def with_best(status: Status, best: Best | None) -> Status:
    return replace(status, best_step=best.step, best_loss=best.loss) if best else status


def read_status(folder: Path) -> Status:
    """All but the best checkpoint. That takes every event, and this is cheap enough to poll."""
    # Check liveness before reading events, or a run that ends in between would look dead.
    alive = [control for control in node_controls(folder) if presence.is_alive(control)]
    driver, _ = presence.last_seen(alive[0] if alive else Control(folder, 0)) or (None, 0)
    events = _last_events(folder)
    since = driver.since if driver else 0
    current = [event for event in events if event.get("time", 0) >= since]
    finish = current[-1] if current and current[-1]["event"] == "finish" else None
    job = slurm_job.live_job(folder)

    state: State
    reason = None
    if alive:
        stops = [stop for control in alive if (stop := control.written_stop())]
        begun = any(event["event"] != "finish" for event in current) and not finish
        state = "stopping" if stops else "running" if begun else "starting"
        if finish and finish["status"] != "failed":  # Its observers are catching up.
            state = "stopping"
        reason = stops[0].reason if stops else None
    elif job:
        state, reason = _JOB_STATES.get(job.state, "queued"), job.reason
    elif finish:
        state, reason = finish["status"], finish.get("reason")
    elif not (driver or (folder / RUN_FILE).exists()):
        state, reason = "failed", "it was never launched"
    else:
        state, reason = "dead", "no process is left, and none recorded an end"

    recipe = None
    lengths = (event.get("max_steps") for event in reversed(events))  # For a run with no loop.
    max_steps = next((length for length in lengths if type(length) is int), None)
    with suppress(UserError, KeyError, TypeError, ValueError):
        stored = read_run_file(folder / RUN_FILE)
        if "max_steps" in stored["settings"]:
            max_steps = int(stored["settings"]["max_steps"])
        recipe = str(stored["recipe"])
    metrics = [event for event in events if event["event"] == "metrics"]
    steps = [e["step"] for e in events if "step" in e and e["event"] != "checkpoint"]
    saved = list_checkpoints(folder)
    return Status(
        folder=str(folder),
        state=state,
        live=bool(alive or job),
        reason=reason,
        recipe=recipe,
        step=steps[-1] if steps else None,
        max_steps=max_steps,
        loss=metrics[-1].get("loss") if metrics else None,
        checkpoint_step=saved[-1].step if saved else None,
        updated=max(since, events[-1].get("time", 0) if events else folder.stat().st_mtime),
        host=driver.host if driver else None,
        pid=driver.pid if driver and alive else None,
        slurm_job=job.id if job else None,
    )


def _last_events(folder: Path) -> list[Event]:
    try:
        start = max(0, (folder / EVENTS_FILE).stat().st_size - _TAIL_BYTES)
        return [event for event, _ in EventReader(folder, start).read() if _is_sound(event)]
    except OSError:
        return []


def _is_sound(event: Event) -> bool:
    """Whether the event is well-formed. One edited file must not break `toolkit runs`."""
    numbers = (event.get("time", 0), event.get("step", 0), event.get("loss") or 0)
    ended = event["event"] != "finish" or event.get("status") in ("completed", "stopped", "failed")
    return ended and all(isinstance(number, int | float) for number in numbers)
