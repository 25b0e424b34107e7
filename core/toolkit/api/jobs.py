"""Plans and runs for Python programs.

Plugins and the driver run in a process of their own (`background.py`). So the caller imports no
framework, keeps no stale cache, and is left with no signal handler, lock, thread or child process.
"""

import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.runs import index, presence, slurm_job
from toolkit.runs.best import Best
from toolkit.runs.control import Stop
from toolkit.runs.events import EXITED, EventReader, Metrics, Outcome
from toolkit.runs.folder import lacks_final
from toolkit.runs.status import Status, node_controls, read_status, with_best
from toolkit.support.findings import Finding, UserError, has_errors
from toolkit.support.probe import run_probe

_BACKGROUND = "toolkit.api.background"
_log = logging.getLogger("toolkit")


@dataclass(frozen=True)
class Plan:
    """What `toolkit.plan` returns.

    Attributes:
        findings: Every result of the checks, errors first.
    """

    findings: list[Finding]
    _json: dict[str, Any] = field(repr=False)

    @property
    def refused(self) -> bool:
        """Whether `toolkit.start` would refuse the run."""
        return has_errors(self.findings)

    def as_json(self) -> dict[str, Any]:
        """What `toolkit recipe --dry-run --json` prints."""
        return deepcopy(self._json)


@dataclass(frozen=True)
class Job:
    """A run, live or not. It holds only the folder, so any process can open the same run.

    Attributes:
        folder: The run folder, as an absolute path.
    """

    folder: Path

    def status(self) -> Status:
        """What `toolkit status` shows."""
        return with_best(read_status(self.folder), Best.find(self.folder))

    def wait(self, timeout: float | None = None) -> Outcome:
        """Block until the run ends. After `timeout` seconds, raise `TimeoutError` instead."""
        began = time.monotonic()
        while (found := read_status(self.folder)).live:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{self.folder} is still {found.state}")
            _pause(found)
        ended = found.state if found.state in ("completed", "stopped") else "failed"
        return Outcome.of({"status": ended, "step": found.step or 0, "reason": found.reason})

    def stop(self) -> Outcome:
        """Ask the run to save after its current step and stop, and wait until it has ended."""
        stop_run(self.folder, wait=True, say=_log.info)
        return self.wait()

    def resume(self, **changes: Any) -> "Job":
        """Start again from the last good checkpoint, with the stored settings and `changes`."""
        found = self.status()
        refuse_if_live(found, changes)
        if is_finished(found) and not changes:
            return self
        return _start({"resume": str(self.folder), "keywords": changes})

    def metrics(self) -> list[Metrics]:
        """The `metrics` events so far, as dicts. A step that a resume repeated appears once."""
        return self._events("metrics")

    def evaluations(self) -> list[Metrics]:
        """The `eval` events so far, as dicts. Their `loss` is the held-out loss."""
        return self._events("eval")

    def _events(self, kind: str) -> list[Metrics]:
        by_step: dict[int, Metrics] = {}
        for event, _ in EventReader(self.folder).read():
            if event["event"] == "start":
                by_step = {step: kept for step, kept in by_step.items() if step <= event["step"]}
            elif event["event"] == kind:
                by_step[event["step"]] = Metrics(event)
        return list(by_step.values())


def plan(recipe: str | os.PathLike[str], /, **settings: Any) -> Plan:
    """Check a run and describe it, without starting it. It takes the arguments of `start`.

    It also takes `hardware="8xH100"` and `rehearse=True`.
    """
    asked = _as_json({"recipe": recipe, "keywords": settings})
    planned = run_probe(f"{_BACKGROUND}:plan", asked)
    return Plan([Finding(**finding) for finding in planned["findings"]], planned)


def start(recipe: str | os.PathLike[str], /, **settings: Any) -> Job:
    """Start a recipe, given by its name or its file, and return once the workers are launched.

    Settings are keywords, such as `learning_rate=3e-4`. So are `profile`, `config`, `fit`, `force`
    and `extra_args`. A refused run raises `UserError`, and warnings go to the logger "toolkit".
    The run goes on if this process ends: stop it with `Job.stop` or `toolkit stop`.
    """
    return _start({"recipe": recipe, "keywords": settings})


def open_run(folder: str | os.PathLike[str]) -> Job:
    """Open an existing run, given by its folder or by its name in `toolkit runs`."""
    return Job(index.find_run(os.fspath(folder)))


def stop_run(folder: Path, wait: bool, say: Callable[[str], None]) -> None:
    asked = False
    while (found := read_status(folder)).live:
        # Repeat the request on each poll, since the run may be restarting or requeueing.
        alive = [control for control in node_controls(folder) if presence.is_alive(control)]
        for control in alive:
            if control.written_stop() is not Stop.TOOLKIT_STOP:
                control.request_stop(Stop.TOOLKIT_STOP)
        asked = asked or bool(alive)
        job = None if alive else slurm_job.live_job(folder)
        # Once its drivers have been asked, a running job is about to end by itself.
        if job and job.state != slurm_job.ENDING and not (asked and job.state == "RUNNING"):
            slurm_job.cancel(job)
            say(f"Cancelled Slurm job {job.id}.")
        if not wait:
            return
        _pause(found)


def is_finished(run: Status) -> bool:
    """Whether a resume that changes nothing would have nothing to do."""
    if run.state != "completed":
        return False
    return run.reason == EXITED or not lacks_final(Path(run.folder), run.step)


def refuse_if_live(run: Status, changes: Iterable[str]) -> None:
    """Refuse a live run, unless this node may be joining others. The plan checks this node."""
    joining = any(name.lstrip("-").startswith(("node", "nnodes")) for name in changes)
    joins = len(node_controls(Path(run.folder))) > 1 or (run.state == "starting" and joining)
    if run.live and not joins:
        fix = f"Wait for it, or run: toolkit stop {shlex.quote(run.folder)}"
        raise UserError(f"{run.folder} is {run.state}.", fix, code="folder-in-use")


def _pause(run: Status) -> None:
    time.sleep(2 if run.slurm_job else 0.2)


def _as_json(asked: dict[str, Any]) -> Any:
    """Paths and numpy numbers become strings, which the settings parse like flag values."""
    return json.loads(json.dumps(asked, default=str))


def _start(asked: dict[str, Any]) -> Job:
    argv, pipe = [sys.executable, "-P", "-m", _BACKGROUND], subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, start_new_session=True) as driver:
        assert driver.stdin
        assert driver.stdout
        try:
            with driver.stdin:
                driver.stdin.write(json.dumps(_as_json(asked)).encode())
            for kind, content in map(json.loads, driver.stdout):
                if kind == "started":
                    return Job(Path(content))
                if kind == "refused":
                    raise UserError.of(Finding(**finding) for finding in content)
                _log.log(logging.WARNING if kind == "warning" else logging.INFO, "%s", content)
        except KeyboardInterrupt:  # The caller gets no Job to stop, so end the driver.
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGTERM)
            raise
    message = "The driver ended before the launch: it was stopped, killed, or it crashed."
    raise UserError(message, "If it crashed, its error is on standard error.", code="launcher")
