"""Puts the run folder in order for a launch, whatever state the last one left it in."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.control import Control
from toolkit.runs.events import append_event, drop_torn_event, milestones
from toolkit.runs.folder import EVENTS_FILE, FINAL, RunFolder
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.support import ownership

_COPIED_BYTES = 2**26  # A larger file is hard-linked instead.


def tidy(run: Run[Settings], control: Control) -> None:
    for partial in (
        *run.folder.glob(".final.partial"),
        *run.folder.glob(".final.????????.partial"),
        *run.folder.glob("checkpoints/.step-*.partial"),
    ):
        shutil.rmtree(partial, ignore_errors=True)
    # Move outputs from after the starting step to superseded/, so `latest` cannot find them.
    step = run.resume.step if run.resume else 0
    abandoned = [saved.path for saved in list_checkpoints(run.folder) if saved.step > step]
    if abandoned:
        abandoned.append(run.folder / FINAL)
    if run.resume is None:
        abandoned.append(run.folder / EVENTS_FILE)
        for name in ("delivered", "undelivered.json"):
            (control.path / name).unlink(missing_ok=True)
    ownership.set_aside(run.folder, abandoned)
    _announce_checkpoints(run.folder)


def _announce_checkpoints(folder: Path) -> None:
    """Log any checkpoint whose event a crash lost, so that observers still see it."""
    drop_torn_event(folder)
    announced: set[int] = set()
    for event in milestones(folder):
        if event["event"] == "start":  # Later checkpoints were set aside then.
            announced = {step for step in announced if step <= event["step"]}
        elif event["event"] == "checkpoint":
            announced.add(event["step"])
    for saved in list_checkpoints(folder):
        if saved.step not in announced:
            path = str(saved.path.relative_to(folder))
            append_event(folder, "checkpoint", step=saved.step, path=path)


@contextmanager
def prepared_restored_on_error(run: Run[Settings]) -> Iterator[None]:
    """Restore `prepared/` on error, so a refused resume keeps the run's tokenizer and tokens."""
    prepared, kept = RunFolder(run.folder).prepared, run.folder / ".prepared.kept"
    # On several nodes, others are writing there too.
    if not (run.resume and prepared.is_dir() and run.settings.nnodes == 1):
        yield
        return
    shutil.rmtree(kept, ignore_errors=True)
    try:
        shutil.copytree(prepared, kept, symlinks=True, copy_function=_keep)
        try:
            yield
        except BaseException:
            shutil.rmtree(prepared, ignore_errors=True)
            kept.rename(prepared)
            raise
    finally:
        shutil.rmtree(kept, ignore_errors=True)


def _keep(source: str, target: str) -> None:
    if Path(source).stat().st_size > _COPIED_BYTES:
        with suppress(OSError):  # A file system with no hard links.
            return os.link(source, target)
    shutil.copy2(source, target)
    return None
