"""Carries out a plan: claims the run folder, prepares the data, and supervises the launch."""

import shutil
import time
from dataclasses import replace
from typing import Any

from toolkit.findings import Finding, UserError
from toolkit.hooks import Hooks
from toolkit.launch.launch import Launch
from toolkit.launch.supervisor import Display, Ending, Supervisor
from toolkit.runs.checkpoints import read_manifest
from toolkit.runs.control import Control
from toolkit.runs.events import EVENTS_FILE
from toolkit.runs.run import Run, write_run_file
from toolkit.settings.common import Settings


def drive(
    run: Run[Settings], plugin: str, launch: Launch, hooks: Hooks, display: Display
) -> Ending:
    """Raises `UserError` if the run is refused before its launcher starts."""
    control = Control(run.folder, run.settings.node_rank)
    try:
        control.claim()
        run = replace(run, prepared=_prepare(run, hooks, display))
        _warn_if_data_changed(run, display)
        if run.settings.node_rank == 0:
            _tidy(run, control)
            write_run_file(run, plugin)
        supervisor = Supervisor(run, launch, hooks, control, display)
    except OSError as error:
        raise UserError(
            f"Cannot write to {run.folder}: {error.strerror}.",
            "Free some space, or choose another --output-dir.",
            code="output-dir",
        ) from None
    return supervisor.follow()


def _prepare(run: Run[Settings], hooks: Hooks, display: Display) -> dict[str, Any]:
    prepared: dict[str, Any] = {}
    # Last to first, so that a recipe sees, and may replace, what the one it extends has prepared.
    for plugin, prepare in reversed(list(hooks.each("prepare"))):
        try:
            for result in prepare(run=replace(run, prepared=dict(prepared)), say=display.say):
                prepared.update(result)
        except (Exception, SystemExit) as error:
            raise UserError.of(hooks.explain("prepare", error, plugin)) from None
    return prepared


def _warn_if_data_changed(run: Run[Settings], display: Display) -> None:
    if run.resume is None:
        return
    if read_manifest(run.resume.path)["data_fingerprint"] != run.prepared.get("data_fingerprint"):
        message = "The data differs from what the checkpoint was trained on."
        fix = "An exact resume needs the same data and tokenizer."
        display.finding(Finding("warning", "resume-differs", message, fix))


def _tidy(run: Run[Settings], control: Control) -> None:
    """Clear away what an earlier launch left unfinished."""
    for partial in (
        *run.folder.glob(".final*.partial"),
        *run.folder.glob("checkpoints/.*.partial"),
    ):
        shutil.rmtree(partial, ignore_errors=True)
    events = run.folder / EVENTS_FILE
    if run.resume is None and events.exists():
        # An attempt that never reached a checkpoint: its steps are not this run's.
        (run.folder / "logs").mkdir(exist_ok=True)
        events.rename(run.folder / "logs" / f"events-until-{time.time():.0f}.jsonl")
        (control.path / "delivered").unlink(missing_ok=True)
