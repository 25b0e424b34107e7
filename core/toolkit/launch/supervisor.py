"""Starts the launcher and follows the run until no process of it is left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from subprocess import TimeoutExpired
from typing import Protocol

from toolkit.findings import Finding
from toolkit.hooks import Hooks
from toolkit.launch import failures
from toolkit.launch.launch import Launch
from toolkit.launch.observers import Observers
from toolkit.launch.processes import ProcessTree
from toolkit.launch.signals import Signals
from toolkit.redaction import redact
from toolkit.runs.control import NODE_VARIABLE, Control, Stop
from toolkit.runs.events import (
    Event,
    EventReader,
    Outcome,
    append_event,
    drop_torn_event,
    finding_of,
    last_finish,
)
from toolkit.runs.run import Run
from toolkit.settings.common import Settings

_POLL_SECONDS = 0.1
_FAILURE_GRACE_SECONDS = 8  # For the launcher to record how a worker died.
_EXIT_GRACE_SECONDS = 60  # For the processes to exit after the finish event.


class Display(Protocol):
    def event(self, event: Event) -> None: ...
    def finding(self, finding: Finding) -> None: ...
    def say(self, text: str) -> None: ...


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    exit_code: int
    errors: list[Finding] = field(default_factory=list)


class Supervisor:
    """One node's driver. Node 0's also shows the events and delivers them to the observers."""

    def __init__(
        self, run: Run[Settings], launch: Launch, hooks: Hooks, control: Control, display: Display
    ) -> None:
        self._run, self._launch, self._hooks = run, launch, hooks
        self._control, self._display = control, display
        self._leads = run.settings.node_rank == 0
        self._step = run.resume.step if run.resume else 0
        self._outcome: Outcome | None = None
        self._stopping = False
        self._objections: list[Finding] = []
        self._warned: set[Finding] = set()
        self._observers: Observers | None = None
        self._log = run.folder / "logs" / f"launcher-{run.settings.node_rank}.log"
        self._log.parent.mkdir(exist_ok=True)
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        self._events = EventReader(run.folder, drop_torn_event(run.folder) if self._leads else 0)
        self._earlier_finish = None if self._leads else last_finish(run.folder)
        self._signals = Signals()
        self._tree = ProcessTree(launch, {NODE_VARIABLE: str(run.settings.node_rank)}, self._log)

    def follow(self) -> Ending:
        if self._leads:
            cursor = self._control.path / "delivered"
            self._observers = Observers(self._hooks, self._run, cursor, self._display.finding)
        try:
            errors = self._wait()
        except BaseException:
            self._request_stop(Stop.DRIVER_DIED)  # Never a kill: they can still save.
            raise
        self._tree.kill()
        self._read_events()
        if self._launch.watch and not self._leads:
            self._await_node_0()
        ending = self._conclude(errors)
        if self._observers:
            self._drain(self._observers)
        return ending

    def _wait(self) -> list[Finding]:
        """Returns when the run is over, with what would explain a missing finish event."""
        finished_at = None
        while True:
            status = self._tree.launcher.poll()
            self._read_events()
            workers = self._control.workers()
            if len(self._signals.received) > 1:
                message = f"Killed by a second {self._signals.received[-1].name}, with no save."
                return [Finding("error", "killed", message)]
            if lost := failures.casualties(workers, self._control):
                if not lost[0].errors:
                    with suppress(TimeoutExpired):
                        self._tree.launcher.wait(_FAILURE_GRACE_SECONDS)
                return failures.explain_worker(lost[0], self._run.folder, self._launcher_output())
            if status is not None:
                training = any(state.state == "running" for state, _ in workers)
                if self._launch.watch and self._launch.stop and self._leads and not self._outcome:
                    training = training or status < 0  # Killed, and a foreign trainer lives on.
                if not (training and self._tree.members()):
                    return failures.explain_launcher(status, self._log, self._launcher_output())
                self._request_stop(Stop.LAUNCHER_DIED)
            if self._signals.received:
                self._request_stop(self._signals.received[0])
            if self._outcome:
                finished_at = finished_at or time.monotonic()
                grace = 0 if self._outcome.status == "failed" else _EXIT_GRACE_SECONDS
                if time.monotonic() - finished_at >= grace:
                    return []
            time.sleep(_POLL_SECONDS)

    def _await_node_0(self) -> None:
        """Only its watcher knows how a foreign trainer ended."""
        self._display.say("This node's workers have ended. Waiting for node 0; Ctrl+C skips that.")
        node_0, signals = Control(self._run.folder, 0), len(self._signals.received)
        while len(self._signals.received) == signals < 2:
            live = node_0.is_live()
            if (finish := last_finish(self._run.folder)) and finish != self._earlier_finish:
                return self._note(finish)
            if not live:
                return None
            time.sleep(10 * _POLL_SECONDS)

    def _request_stop(self, why: Stop) -> None:
        if self._stopping:
            return
        self._stopping = True
        self._control.request_stop(why)
        self._display.say(
            f"Stopping ({why.reason}): the workers save after this step. "
            "A second Ctrl+C kills them without saving."
        )
        if self._launch.stop:
            with self._plugin_code():
                self._launch.stop(self._tree.launcher.pid)

    def _read_events(self) -> None:
        if not self._leads:
            return
        if self._launch.watch:
            with self._plugin_code():
                for fields in self._launch.watch():
                    with self._plugin_code():  # One bad event must not lose the rest.
                        reason = {"reason": redact(fields["reason"])} if "reason" in fields else {}
                        append_event(self._run.folder, **{**fields, **reason})
        for event, _ in self._events.read():
            self._note(event)
            self._display.event(event)
        if self._observers:
            self._observers.poll()

    def _note(self, event: Event) -> None:
        self._step = event.get("step", self._step)
        if event["event"] == "start":
            self._objections = []
        elif event["event"] == "finding" and event["severity"] == "error":
            self._objections.append(finding_of(event))
        elif event["event"] == "finish":
            self._outcome = Outcome.of(event)

    def _conclude(self, errors: list[Finding]) -> Ending:
        """Success is known from the finish event, never from the launcher's exit status."""
        states = [state.state for state, _ in self._control.workers()]
        if not self._leads and set(states) == {"done"}:
            for event, _ in self._events.read():  # From the file's start: the last launch stands.
                self._note(event)
        outcome, killed = self._outcome, any(error.code == "killed" for error in errors)
        if outcome is None:
            outcome = Outcome("failed", self._step, errors[0].message)
            if self._leads:
                with suppress(OSError):  # The disk may be what failed.
                    drop_torn_event(self._run.folder)
                    append_event(self._run.folder, "finish", **asdict(outcome))
                self._read_events()
        elif outcome.status == "failed" and not killed:
            errors = [Finding("error", "worker", outcome.reason)]
        if outcome.status == "failed":
            return Ending(outcome, self._signals.received[0].exit_code if killed else 1, errors)
        if outcome.status == "stopped":
            if self._objections:
                return Ending(outcome, 1, self._objections)
            # By our own signal, or else by one that reached a worker or another node.
            theirs = (stop for stop in Stop if stop.reason == outcome.reason)
            if causes := [*self._signals.received, *theirs]:
                return Ending(outcome, causes[0].exit_code)
        return Ending(outcome, 0)

    def _drain(self, observers: Observers) -> None:
        observers.close()
        signals = len(self._signals.received)
        if observers.wait(2) or signals > 1:
            return
        self._display.say("Training is over. Waiting for plugins to see it; Ctrl+C skips that.")
        while not observers.wait(_POLL_SECONDS) and len(self._signals.received) == signals:
            pass

    def _launcher_output(self) -> str:
        with self._log.open("rb") as stream:
            stream.seek(max(self._log_start, self._log.stat().st_size - 2**16))
            return stream.read().decode(errors="replace")

    @contextmanager
    def _plugin_code(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for finding in self._hooks.explain("build_launcher", error):
                if finding not in self._warned:
                    self._warned.add(finding)
                    self._display.finding(replace(finding, severity="warning"))
