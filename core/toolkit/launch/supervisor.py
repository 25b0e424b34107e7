"""Starts one launch, follows it, and leaves no process behind however it ends."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from toolkit.launch import endings
from toolkit.launch.endings import Display, Ending, judge
from toolkit.launch.hangs import Hangs
from toolkit.launch.observers import Observers
from toolkit.launch.peers import Peers
from toolkit.launch.processes import Logs, ProcessTree
from toolkit.plugins.hooks import Hooks
from toolkit.plugins.values import Launch
from toolkit.runs import presence, slurm_job
from toolkit.runs.control import NODE_VARIABLE, Control, Stop, WorkerState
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
from toolkit.runs.signals import Signals
from toolkit.settings.common import Settings
from toolkit.support.findings import Finding
from toolkit.support.redaction import redact

_POLL_SECONDS = 0.2
_FAILURE_GRACE_SECONDS = 8  # For the launcher to record how a worker died.
_EXIT_GRACE_SECONDS = 60  # For the processes to exit after the finish event.
_JOB_DRAIN_SECONDS = 20
_PEER_GRACE_SECONDS = 3  # For other nodes to dump their stacks before our exit breaks collectives.


class Supervisor:
    """Supervises one node's launch. On node 0 it also displays events and runs the observers."""

    def __init__(
        self,
        run: Run[Settings],
        launch: Launch,
        hooks: Hooks,
        control: Control,
        display: Display,
        signals: Signals,
    ) -> None:
        self._run, self._launch, self._hooks = run, launch, hooks
        self._control, self._display, self._signals = control, display, signals
        node = run.settings.node_rank
        self._leads = node == 0
        self._step = run.resume.step if run.resume else 0
        self._outcome: Outcome | None = None
        self._stopping: Stop | None = None
        # An external trainer reports no progress here, so assume that it has started.
        self._begun = bool(launch.watch or launch.stop)
        self._objections: list[Finding] = []
        self._warned: set[Finding] = set()
        self._observers: Observers | None = None
        self._logs = Logs(run, launch)
        self._events = EventReader(run.folder, drop_torn_event(run.folder) if self._leads else 0)
        self._earlier_finish = None if self._leads else last_finish(run.folder)
        # An external trainer's `watch` monitors the other nodes itself.
        self._nodes = run.settings.nnodes if launch.rendezvous_port and not launch.watch else 0
        self._peers = Peers(control, node, self._nodes)
        self._tree = ProcessTree(launch, {NODE_VARIABLE: str(node)}, self._logs.launcher)
        self._hangs = Hangs(control, self._tree, run.options.hang_timeout)

    def follow(self) -> Ending:
        if self._leads:
            cursor = self._control.path / "delivered"
            self._observers = Observers(self._hooks, self._run, cursor, self._display.finding)
        try:
            errors, certain = self._wait()
        except BaseException:
            self._request_stop(Stop.DRIVER_DIED)  # Do not kill: the workers can still save.
            raise
        # Only node 0 has read the finish event. Other nodes use their workers' states.
        done = {state.state for state, _ in self._control.workers()} == {"done"}
        failed = not (self._outcome or done)
        self._peers.announce(errors if failed and certain else [])
        if failed and errors[0].code == "hang" and self._nodes > 1:
            time.sleep(_PEER_GRACE_SECONDS)
        self._tree.kill()
        self._logs.mask_secrets()
        if failed and not certain:
            errors = self._peers.settle() or errors
        self._read_events()
        if not self._leads:
            self._hear_from_node_0(done)
        ending = self._conclude(errors)
        if self._observers:
            self._drain(self._observers)
        return ending

    def _wait(self) -> tuple[list[Finding], bool]:
        """Wait for the run to end. Returns the errors that would explain a missing finish event.

        The second result is False if those errors may only be the effect of another node's failure.
        """
        finished_at = None
        while True:
            status = self._tree.launcher.poll()
            self._read_events()
            self._logs.mask_secrets()
            workers = self._control.workers()
            self._begun = self._begun or self._control.progress() > 0
            # Another trainer may be running, and have something to save, without a sign of it.
            self._begun = self._begun or bool(workers and not self._run.settings.uses_loop)
            if len(self._signals.received) > 1:
                message = f"Killed by a second {self._signals.received[-1].name}, with no save."
                return [Finding("error", endings.KILLED, message)], True
            if why := next(iter(self._signals.received), self._control.written_stop()):
                self._request_stop(why)
                if not self._begun:  # There is nothing to save.
                    return [Finding("error", endings.NOT_BEGUN, why.reason)], True
            if lost := endings.casualties(workers, self._control):
                return self._explain(lost[0]), not lost[0].errors
            if status is not None:
                training = self._begun and any(state.state == "running" for state, _ in workers)
                if self._launch.watch and self._launch.stop and self._leads and not self._outcome:
                    training = training or status < 0  # The launcher was killed; its trainer lives.
                if not (training and self._tree.members()):
                    log, said = self._logs.launcher, self._logs.launcher_output()
                    return endings.explain_launcher(status, log, said), True
                self._request_stop(Stop.LAUNCHER_DIED)
            if self._outcome:
                finished_at = finished_at or time.monotonic()
                grace = 0 if self._outcome.status == "failed" else _EXIT_GRACE_SECONDS
                if time.monotonic() - finished_at >= grace:
                    return [], True
            elif errors := self._peers.check():
                self._hangs.collect_stacks()
                return errors, False
            elif errors := self._hangs.check(sum(alive for _, alive in workers)):
                return errors, True
            time.sleep(_POLL_SECONDS)

    def _explain(self, casualty: WorkerState) -> list[Finding]:
        if casualty.code == "worker":  # It may be a collective's own timeout.
            self._hangs.collect_stacks()
        deadline = time.monotonic() + (0 if casualty.errors else _FAILURE_GRACE_SECONDS)
        while time.monotonic() < deadline and not self._tree.wait(_POLL_SECONDS):
            if self._exit_status(casualty):
                break
        return endings.explain_worker(casualty, self._run.folder, self._exit_status(casualty))

    def _exit_status(self, worker: WorkerState) -> int | None:
        if worker.pid == self._tree.launcher.pid:  # A lone worker is its own launcher.
            return self._tree.launcher.poll()
        return endings.exit_status(worker, self._logs.launcher_output())

    def _hear_from_node_0(self, done: bool) -> None:
        if self._launch.watch:
            return self._await_node_0()
        for event, _ in self._events.read():  # Reads the whole file, so the last launch wins.
            if done or event["event"] == "metrics":
                self._note(event)
        return None

    def _await_node_0(self) -> None:
        """Wait for node 0's finish event: only its `watch` sees how an external trainer ended."""
        self._display.say("This node's workers have ended. Waiting for node 0; Ctrl+C skips that.")
        node_0, signals = Control(self._run.folder, 0), len(self._signals.received)
        while len(self._signals.received) == signals < 2:
            live = presence.is_alive(node_0)
            if (finish := last_finish(self._run.folder)) and finish != self._earlier_finish:
                return self._note(finish)
            if not live:
                return None
            time.sleep(1)

    def _request_stop(self, why: Stop) -> None:
        if self._stopping:
            return
        self._stopping = why
        if self._control.written_stop() is None:
            try:
                self._control.request_stop(why)
            except OSError:  # The disk is full, and the workers will fail at their next write.
                self._stopping = None
                return
        if self._begun and not self._run.settings.uses_loop:
            self._display.say(
                f"Stopping ({why.reason}): waiting for the trainer to end. "
                "A second Ctrl+C kills it."
            )
        elif self._begun:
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
        self._begun = True
        # A background save's event arrives after later steps, and must not rewind the step.
        earliest = self._step if event["event"] == "checkpoint" else 0
        self._step = max(earliest, event.get("step", self._step))
        if event["event"] == "start":
            self._objections = []
        elif event["event"] == "finding" and event["severity"] == "error":
            self._objections.append(finding_of(event))
        elif event["event"] == "finish":
            self._outcome = Outcome.of(event)

    def _conclude(self, errors: list[Finding]) -> Ending:
        """Success is known from the finish event, never from the launcher's exit status."""
        outcome = self._outcome
        if outcome is None:
            stopped = errors[0].code == endings.NOT_BEGUN
            outcome = Outcome("stopped" if stopped else "failed", self._step, errors[0].message)
            if self._leads:
                with suppress(OSError):  # The disk may be what failed.
                    drop_torn_event(self._run.folder)
                    append_event(self._run.folder, "finish", **asdict(outcome))
                self._read_events()
        elif outcome.status == "failed" and endings.KILLED not in (e.code for e in errors):
            errors = [Finding("error", "worker", outcome.reason)]
        stops = self._signals.received[:1]
        if self._control.written_stop() is Stop.TOOLKIT_STOP:
            stops.insert(0, Stop.TOOLKIT_STOP)
        return judge(outcome, errors if outcome.status == "failed" else self._objections, stops)

    def _drain(self, observers: Observers) -> None:
        observers.close()
        signals = len(self._signals.received)
        if observers.wait(2) or signals > 1:
            return
        self._display.say("Training is over. Waiting for plugins to see it; Ctrl+C skips that.")
        # A signalled Slurm job must reach its requeue in time. The next launch delivers the rest.
        hurried = signals and slurm_job.own_job()
        deadline = time.monotonic() + (_JOB_DRAIN_SECONDS if hurried else math.inf)
        while len(self._signals.received) == signals and time.monotonic() < deadline:
            if observers.wait(_POLL_SECONDS):
                return

    @contextmanager
    def _plugin_code(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for finding in self._hooks.explain("build_launcher", error):
                if finding not in self._warned:
                    self._warned.add(finding)
                    self._display.finding(replace(finding, severity="warning"))
