"""Which checkpoints `--keep-checkpoints` keeps, and how a reader keeps one from being pruned."""

import fcntl
import os
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from toolkit.runs.best import Evaluations
from toolkit.runs.checkpoints import MANIFEST, find_damage, list_checkpoints, read_manifest
from toolkit.runs.events import EventReader
from toolkit.support import files, ownership


class Retention:
    """Keeps the last `count` intact checkpoints, and the intact one with the lowest eval loss.

    Of equally good ones it keeps the newest, unless the run `selects` a best, which is the first.
    """

    def __init__(self, folder: Path, count: int, selects: bool = False) -> None:
        self._folder, self.count, self._selects = folder, count, selects
        self._events = EventReader(folder)
        self._evaluations = Evaluations()

    def prune(self, seen: int, owed: Container[int] = ()) -> None:
        """Steps after `seen` await the observers, and do not count. Steps in `owed` stay too."""
        saved = [c for c in list_checkpoints(self._folder) if c.step <= seen] if self.count else []
        if len(saved) <= self.count:
            return
        for event, _ in self._events.read(with_metrics=False):
            self._evaluations.follow(event)
        paths = {checkpoint.step: checkpoint.path for checkpoint in saved}
        recent = 0
        while saved and recent < self.count:
            # A damaged checkpoint is kept for inspection until `count` intact ones are newer.
            recent += not find_damage(saved.pop().path)
        ranked = self._evaluations.ranked(paths)
        if not self._selects:
            ranked.sort(key=lambda step: (self._evaluations.losses[step], -step))
        best = next((step for step in ranked if not find_damage(paths[step])), None)
        for checkpoint in saved:
            if checkpoint.step != best and not (
                checkpoint.step in owed or checkpoint.path.is_symlink()
            ):
                self._remove_unless_held(checkpoint.path)

    def _remove_unless_held(self, path: Path) -> None:
        try:
            made = {MANIFEST, *read_manifest(path)["files"]}
        except files.Damaged:  # Nothing says which of its files are ours.
            return ownership.set_aside(self._folder, [path])
        with (path / MANIFEST).open("r+b") as lock:  # NFS locks only a file that is open to write.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            except OSError:
                pass  # A file system with no locks.
            doomed = ownership.withdraw(self._folder, path, made)
        return shutil.rmtree(doomed, ignore_errors=True)  # NFS cannot delete a file that is open.


def hold(checkpoint: Path) -> int | None:
    """Keep a checkpoint until the returned descriptor is closed. None if it is not there."""
    try:
        descriptor = os.open(checkpoint / MANIFEST, os.O_RDONLY)
    except FileNotFoundError:
        return None
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    if checkpoint.exists():
        return descriptor
    os.close(descriptor)
    return None
