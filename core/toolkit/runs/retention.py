"""Which checkpoints `--keep-checkpoints` keeps, and how a reader keeps one from being pruned."""

import fcntl
import os
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from toolkit.runs.checkpoints import (
    MANIFEST,
    Checkpoint,
    find_damage,
    list_checkpoints,
    read_manifest,
)
from toolkit.runs.events import EventReader
from toolkit.support import files, ownership


class Retention:
    """Keeps the last `count` intact checkpoints, and the intact one with the lowest eval loss."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count = folder, count
        self._events = EventReader(folder)
        self._held_out: dict[int, float] = {}

    def prune(self, seen: int, owed: Container[int] = ()) -> None:
        """Steps after `seen` await the observers, and do not count. Steps in `owed` stay too."""
        saved = [c for c in list_checkpoints(self._folder) if c.step <= seen] if self._count else []
        if len(saved) <= self._count:
            return
        self._read_losses()
        recent: list[Checkpoint] = []
        while saved and len(recent) < self._count:
            # A damaged checkpoint is kept for inspection until `count` intact ones are newer.
            if not find_damage((newest := saved.pop()).path):
                recent.append(newest)
        judged = [c for c in (*recent, *reversed(saved)) if c.step in self._held_out]
        judged.sort(key=lambda checkpoint: self._held_out[checkpoint.step])
        best = next((checkpoint for checkpoint in judged if not find_damage(checkpoint.path)), None)
        for checkpoint in saved:
            if not (checkpoint == best or checkpoint.step in owed or checkpoint.path.is_symlink()):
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

    def _read_losses(self) -> None:
        for event, _ in self._events.read(with_metrics=False):
            if event["event"] == "start":  # A resume supersedes the losses after its step.
                self._held_out = {s: x for s, x in self._held_out.items() if s <= event["step"]}
            elif event["event"] == "eval" and event["loss"] is not None:
                self._held_out[event["step"]] = event["loss"]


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
