"""Writes checkpoints and `final/` atomically, and in the background where the task allows."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit.runs.checkpoints import MANIFEST, Checkpoint, checkpoint_path, read_manifest
from toolkit.runs.control import disk_full
from toolkit.runs.events import append_event
from toolkit.runs.folder import FINAL
from toolkit.runs.run import Run, seal_checkpoint
from toolkit.settings.common import Settings
from toolkit.support import ownership
from toolkit.support.findings import UserError
from toolkit.training.diagnosis import means_disk_full
from toolkit.training.task import Task, Worker

_SALVAGE_SECONDS = 600


class Saver:
    """All workers write under a hidden name; when the last is done, rank 0 renames it."""

    def __init__(self, run: Run[Settings], worker: Worker, task: Task) -> None:
        self._run, self._task, self._leads = run, task, worker.rank == 0
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def checkpoint(self, step: int, background: bool, facts: Mapping[str, Any]) -> None:
        """Call `wait` first: only one can be written at a time. `facts` go into its manifest."""
        path = checkpoint_path(self._run.folder, step)
        with self._writing(path) as partial:
            if background and _saves_in_background(self._task):
                rest = self._task.begin_background_save(partial)
            else:
                rest = None
                self._task.save(partial)
            self._task.exchange([0])
            if rest is None:
                return self._seal(step, partial, facts)
        # A daemon, and not an executor's thread, so that nothing waits for it after a failure.
        self._thread = threading.Thread(
            target=self._finish, args=(step, rest, facts), name="checkpoint", daemon=True
        )
        self._thread.start()

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Copy another folder's checkpoint into this run, as hard links where that is possible."""
        with self._writing(checkpoint_path(self._run.folder, checkpoint.step)) as partial:
            for name in read_manifest(checkpoint.path)["files"]:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link((checkpoint.path / name).resolve(), partial / name)
                except OSError:  # Another file system, or another user's file.
                    shutil.copyfile(checkpoint.path / name, partial / name)
            # Never a link: readers lock this file, to keep its checkpoint from being pruned.
            shutil.copyfile(checkpoint.path / MANIFEST, partial / MANIFEST)
            self._publish(checkpoint.step, partial)

    def final(self) -> None:
        with self._writing(self._run.folder / FINAL) as partial:
            self._task.export(partial)
            self._task.exchange([0])
            if self._leads:
                ownership.publish(self._run.folder, partial, self._run.folder / FINAL)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def salvage(self) -> None:
        """After a failed step, let the background save finish: its state predates the failure."""
        if self._thread:
            self._thread.join(_SALVAGE_SECONDS)

    def _finish(self, step: int, rest: Callable[[], None], facts: Mapping[str, Any]) -> None:
        try:
            with self._writing(checkpoint_path(self._run.folder, step)) as partial:
                rest()
                self._seal(step, partial, facts)
        except BaseException as error:  # torch's CheckpointException is not an Exception.
            self._error = error

    def _seal(self, step: int, partial: Path, facts: Mapping[str, Any]) -> None:
        if self._leads:
            seal_checkpoint(self._run, step, partial, **facts)
            self._publish(step, partial)

    def _publish(self, step: int, partial: Path) -> None:
        folder, path = self._run.folder, checkpoint_path(self._run.folder, step)
        ownership.publish(folder, partial, path)
        append_event(folder, "checkpoint", step=step, path=str(path.relative_to(folder)))

    @contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        partial = path.with_name(f".{path.name}.partial")
        try:
            partial.mkdir(parents=True, exist_ok=True)
            yield partial
        except BaseException as error:
            if not means_disk_full(error, self._run.folder):
                raise
            shutil.rmtree(partial, ignore_errors=True)  # Frees space for the failure report.
            raise UserError.of([disk_full(self._run.folder)]) from error


def _saves_in_background(task: Task) -> bool:
    """False if a subclass overrides `save` alone, since a background save would bypass it."""
    for names in (getattr(task, "__dict__", {}), *map(vars, type(task).__mro__)):
        if "begin_background_save" in names:
            return True
        if "save" in names:
            break
    return False
