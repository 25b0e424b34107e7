"""Carries out a plan: claims the run folder, prepares the data, and supervises each launch."""

import errno
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from toolkit.launch.cleanup import prepared_restored_on_error, tidy
from toolkit.launch.endings import Display, Ending
from toolkit.launch.rendezvous import meet
from toolkit.launch.supervisor import Supervisor
from toolkit.machine.detection import Machine
from toolkit.planning.checks import check_folder, skipped_checkpoints
from toolkit.plugins.hooks import Hooks
from toolkit.plugins.values import Launch
from toolkit.runs import index, presence, slurm_job
from toolkit.runs.changes import changed_data
from toolkit.runs.checkpoints import find_checkpoint, list_checkpoints
from toolkit.runs.control import Control, Stop
from toolkit.runs.run import Run, merged, write_run_file
from toolkit.runs.signals import Signals
from toolkit.settings.common import Settings
from toolkit.support.findings import UserError, has_errors

_LONGEST_PAUSE_SECONDS = 60


def drive(
    run: Run[Settings], plugin: str, machine: Machine, hooks: Hooks, display: Display
) -> Ending:
    """Raises `UserError` if the run is refused before its first launcher starts."""
    driver = _Driver(run, plugin, machine, hooks, display)
    try:
        driver.claim()
        return driver.run_to_the_end()
    finally:
        driver.leave()


class _Driver:
    def __init__(
        self, run: Run[Settings], plugin: str, machine: Machine, hooks: Hooks, display: Display
    ) -> None:
        self._run, self._plugin, self._machine = run, plugin, machine
        self._hooks, self._display = hooks, display
        self._control = Control(run.folder, run.settings.node_rank)
        self._claimed = False
        self._between_launches = threading.Event()

    def claim(self) -> None:
        # Check again: another run may have started, or even ended, since the plan was made.
        if has_errors(findings := list(check_folder(self._run))):
            raise UserError.of(findings)
        with self._writing():
            self._control.claim()
            self._claimed = True
            presence.arrive(self._control)
        presence.Pulse(self._control, self._heed_stop)
        index.remember(self._run.folder)

    def leave(self) -> None:
        self._between_launches.clear()
        if self._claimed and not any(alive for _, alive in self._control.workers()):
            presence.leave(self._control)

    def run_to_the_end(self) -> Ending:
        allowed = self._run.options.max_restarts
        ending, signals = self._attempt(self._run)
        pause = 1
        for restart in range(1, allowed + 1):
            if not ending.crashed or signals.received:
                break
            signals.restore()
            for error in ending.errors:
                self._display.finding(replace(error, severity="warning"))
            self._display.say(f"Restart {restart} of {allowed}")
            try:
                self._between_launches.set()
                time.sleep(pause)
                run = self._from_latest()
                ending, signals = self._attempt(run)
            except UserError as error:
                return replace(ending, errors=[*ending.errors, *error.findings])
            # Back off while attempts make no progress, as when a device is still busy.
            stuck = ending.outcome.step <= (run.resume.step if run.resume else 0)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if stuck else 1
        return ending

    def _attempt(self, run: Run[Settings]) -> tuple[Ending, Signals]:
        self._between_launches.set()
        with self._writing():
            with prepared_restored_on_error(run):
                run = replace(run, prepared=self._prepare(run))
                if has_errors(changes := list(changed_data(run))):
                    raise UserError.of(changes)
            for change in changes:
                self._display.finding(change)
            run, launch = self._get_ready(run)
            self._between_launches.clear()
            signals = Signals(patient=slurm_job.own_job() is not None)
            supervisor = Supervisor(run, launch, self._hooks, self._control, self._display, signals)
        self._display.launched()
        return supervisor.follow(), signals

    def _get_ready(self, run: Run[Settings]) -> tuple[Run[Settings], Launch]:
        def open_the_folder() -> None:
            self._control.reset()
            tidy(run, self._control)
            write_run_file(run, self._plugin)
            slurm_job.note_begun(run.folder)

        launch, leads = self._build_launcher(run), run.settings.node_rank == 0
        if not leads:
            self._control.reset()
        if run.settings.nnodes > 1 and launch.rendezvous_port:
            agreed = meet(run, launch.rendezvous_port, self._display.say, open_the_folder)
            if agreed.resume != run.resume:  # Node 0 found the newest checkpoint damaged.
                return agreed, self._build_launcher(agreed)
        elif leads:
            open_the_folder()
        return run, launch

    def _from_latest(self) -> Run[Settings]:
        run = self._run
        if not list_checkpoints(run.folder):
            return run
        settings = run.settings.model_copy(update={"resume_from_checkpoint": "latest"})
        latest = find_checkpoint("latest", run.folder, checksums=settings.node_rank == 0)
        run = replace(run, settings=settings, resume=latest)
        for finding in skipped_checkpoints(run):
            self._display.finding(finding)
        return run

    def _prepare(self, run: Run[Settings]) -> dict[str, Any]:
        prepared: dict[str, Any] = {}
        # Last to first, so that a recipe sees, and may replace, what its base has prepared.
        for plugin, prepare in reversed(list(self._hooks.each("prepare"))):
            try:
                so_far = replace(run, prepared=dict(prepared))
                for result in prepare(run=so_far, say=self._display.say):
                    prepared = merged(prepared, dict(result))
            except (Exception, SystemExit) as error:
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise UserError.of(self._hooks.explain("prepare", error, plugin)) from None
        return prepared

    def _build_launcher(self, run: Run[Settings]) -> Launch:
        """The plan's command was made before `prepare`, whose results the real one may need."""
        try:
            return self._hooks.call.build_launcher(run=run, machine=self._machine)
        except (Exception, SystemExit) as error:
            raise UserError.of(self._hooks.explain("build_launcher", error)) from None

    def _heed_stop(self) -> None:
        """Between launches no worker reads the stop request, so turn it into a SIGINT."""
        if self._between_launches.is_set() and self._control.written_stop() is Stop.TOOLKIT_STOP:
            self._between_launches.clear()
            os.kill(os.getpid(), signal.SIGINT)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = error.filename or self._run.folder
            fix = "Free some space, or choose another --output-dir."
            message = f"Cannot write to {place}: {error.strerror}."
            raise UserError(message, fix, code="output-dir") from None
