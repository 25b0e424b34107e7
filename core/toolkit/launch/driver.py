"""Carries out a plan: claims the run folder, prepares the data, and supervises the launch."""

import os
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from toolkit.findings import Finding, UserError, has_errors
from toolkit.hooks import Hooks
from toolkit.launch.launch import Launch
from toolkit.launch.supervisor import Display, Ending, Supervisor
from toolkit.preflight.checks import check_folder
from toolkit.preflight.machine import Machine
from toolkit.runs.checkpoints import FINAL, SUPERSEDED, list_checkpoints, read_manifest
from toolkit.runs.control import Control
from toolkit.runs.events import EVENTS_FILE
from toolkit.runs.run import Run, write_run_file
from toolkit.settings.common import Settings


def drive(
    run: Run[Settings], plugin: str, machine: Machine, hooks: Hooks, display: Display
) -> Ending:
    """Raises `UserError` if the run is refused before its launcher starts."""
    control = Control(run.folder, run.settings.node_rank)
    try:
        # Again: another run may have begun, or even ended, since the plan was made.
        if has_errors(findings := list(check_folder(run))):
            raise UserError.of(findings)
        control.claim()
        run = replace(run, prepared=_prepare(run, hooks, display))
        _warn_if_data_changed(run, display)
        launch = _build_launcher(run, machine, hooks)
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


def _build_launcher(run: Run[Settings], machine: Machine, hooks: Hooks) -> Launch:
    """The plan's command was made before `prepare`, whose results the real one may need."""
    try:
        return hooks.call.build_launcher(run=run, machine=machine)
    except (Exception, SystemExit) as error:
        raise UserError.of(hooks.explain("build_launcher", error)) from None


def _warn_if_data_changed(run: Run[Settings], display: Display) -> None:
    if run.resume is None:
        return
    if read_manifest(run.resume.path)["data_fingerprint"] != run.prepared.get("data_fingerprint"):
        message = "The data differs from what the checkpoint was trained on."
        fix = "An exact resume needs the same data and tokenizer."
        display.finding(Finding("warning", "resume-differs", message, fix))


def _tidy(run: Run[Settings], control: Control) -> None:
    """Clear away what earlier launches left."""
    for partial in (
        *run.folder.glob(".final*.partial"),
        *run.folder.glob("checkpoints/.*.partial"),
    ):
        shutil.rmtree(partial, ignore_errors=True)
    # What belongs to a course that this launch abandons is kept, out of the way of `latest`.
    step = run.resume.step if run.resume else 0
    abandoned = [saved.path for saved in list_checkpoints(run.folder) if saved.step > step]
    if abandoned:
        abandoned.append(run.folder / FINAL)
    if run.resume is None:
        abandoned.append(run.folder / EVENTS_FILE)
        (control.path / "delivered").unlink(missing_ok=True)
    attic = run.folder / SUPERSEDED / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    for path in filter(Path.exists, abandoned):
        os.renames(path, attic / path.relative_to(run.folder))
