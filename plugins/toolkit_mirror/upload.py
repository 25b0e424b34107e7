"""Brings a store up to date with a run folder.

A part is listed in the index only once all its files are in the store, and is taken off the list
before any of them changes. A kill at any moment therefore leaves every listed part whole.
"""

import hashlib
import json
import math
import posixpath
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from toolkit import Checkpoint, Finding, RunFolder, UserError, open_run
from toolkit_mirror.index import (
    EVENTS,
    FINAL,
    MANIFEST,
    PREPARED,
    REPORT,
    RUN_FILE,
    File,
    Index,
    Receipt,
    index_to_extend,
    inside,
    locked,
)
from toolkit_mirror.store import Store

Files = dict[str, File]


class _Changed(Exception):
    """A local file is missing, or does not match its checksum."""


@dataclass
class History:
    """What a run's events say about its saved parts."""

    abandoned: set[int | str] = field(default_factory=set)
    """The steps, and perhaps `FINAL`, that the run has left behind by going back."""
    ended: str | None = None
    keep: int = 0
    """An external trainer's own limit on checkpoints."""
    losses: dict[int, float] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> "History":
        history, saved = cls(), dict[int | str, int]()
        for event in _milestones(folder):
            kind, step = event.get("event"), event.get("step", 0)
            history.ended = event.get("status") if kind == "finish" else None
            if kind == "start":
                history.abandoned |= {name for name, at in saved.items() if at > step}
                history.losses = {at: loss for at, loss in history.losses.items() if at <= step}
            elif kind == "eval" and step and isinstance(loss := event.get("loss"), int | float):
                history.losses[step] = loss
            elif kind == "checkpoint" or history.ended == "completed":
                saved[name := FINAL if history.ended else step] = step
                history.abandoned.discard(name)
                history.keep = event.get("keep", history.keep)
        return history

    def best_among(self, steps: Collection[int]) -> int | None:
        """The one with the lowest held-out loss, or the first of several."""
        scored = [step for step in sorted(steps) if self.losses.get(step, math.inf) < math.inf]
        return min(scored, key=self.losses.__getitem__, default=None)


class Upload:
    """`keep` is `--keep-checkpoints`, if set. `copied` is told each step that has arrived."""

    def __init__(
        self,
        store: Store,
        folder: Path,
        keep: int | None,
        oldest_first: bool = False,
        copied: Callable[[int], None] = lambda step: None,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._store, self._folder, self._given_keep, self._keep = store, folder, keep, 0
        self._oldest_first, self._copied, self._say = oldest_first, copied, say
        self._index = Index(folder=str(folder))
        self._sent: dict[str, str] = {}  # So that a retry repeats no file that has arrived.
        self._records: dict[str, tuple[int, ...]] = {}  # The versions that the store has.
        self._has_checked = False  # Listing a large store is too slow to repeat.
        self._unusable: dict[str, int] = {}  # Damaged checkpoints, with their folders' inodes.

    def run(self, asked: Callable[[], Collection[int]] = tuple) -> list[int]:
        """Copy all that is missing. Returns the steps whose local checkpoints are damaged.

        The steps in `asked` are copied even if they are old enough to be pruned from the store.
        """
        try:
            with locked(self._folder):
                return self._run(asked)
        except OSError as error:
            message = f"Cannot copy {error.filename or self._folder}: {error.strerror}."
            raise UserError(message, "Check the run folder's disk.", code="mirror") from None

    def _run(self, asked: Callable[[], Collection[int]]) -> list[int]:
        self._index = index = index_to_extend(self._store, self._folder)
        history, final = History.of(self._folder), _inode(self._folder / FINAL)
        self._keep = history.keep if self._given_keep is None else self._given_keep
        if not index.revision:
            self._sent.clear()
            self._records.clear()
            self._commit()
        self._withdraw(self._unsound(history))
        self._has_checked = True
        if (receipt := Receipt.read(self._folder)).damaged.pop(index.id, None):
            receipt.write(self._folder)
        self._copy_folder(PREPARED)
        done: set[int] = set()
        damaged: list[int] = []
        while waiting := self._waiting(asked(), done):
            step = min(waiting) if self._oldest_first else max(waiting)
            done.add(step)
            if self._copy_checkpoint(waiting[step]):
                self._copied(step)
                self._prune()
            elif (self._folder / waiting[step]).exists():
                damaged.append(step)
        self._copy_records()
        if _inode(self._folder / FINAL) == final:
            self._copy_folder(FINAL)
        else:  # It has just been written, and the next pass copies its checkpoints first.
            history.ended = None
        self._prune()
        self._delete_unfinished()
        self._commit(history.ended)
        return sorted(damaged)

    def _unsound(self, history: History) -> set[str]:
        """The listed parts that the run has abandoned, or that are damaged in the store."""
        index = self._index
        parts: dict[int | str, str] = {FINAL: FINAL}
        parts.update(index.checkpoints().items())
        left = {parts[name] for name in history.abandoned & parts.keys()}
        return {
            *(part for part in left if not (self._folder / part).exists()),
            *(part for part in self._broken() if (self._folder / part).exists()),
            *Receipt.read(self._folder).damaged.get(index.id, ()),
        }

    def _broken(self) -> Iterator[str]:
        if self._has_checked:
            return
        listed = self._store.sizes()
        for part, files in self._index.parts.items():
            sizes = {f"{part}/{name}": file.size for name, file in files.items()}
            # A listing that failed halfway must not cost a good checkpoint, so ask again.
            suspects = (name for name in sizes if listed.get(name) != sizes[name])
            if any(self._store.size(name) != sizes[name] for name in suspects):
                yield part

    def _waiting(self, asked: Collection[int], done: Collection[int]) -> dict[int, str]:
        local = {
            c.step: f"checkpoints/{c.path.name}" for c in RunFolder(self._folder).checkpoints()
        }
        wanted = self._kept({*local, *self._index.checkpoints()}).union(asked)
        return {step: part for step, part in local.items() if step in wanted and step not in done}

    def _kept(self, steps: Collection[int]) -> set[int]:
        if not self._keep or len(steps) <= self._keep:
            return {*steps}
        # The run's best may be yet to arrive, or deleted here, so the best of these stays too.
        best = self._best_step(), History.of(self._folder).best_among(steps)
        return {*sorted(steps)[-self._keep :], *(step for step in steps if step in best)}

    def _best_step(self) -> int | None:
        return open_run(self._folder).status().best_step

    def _copy_checkpoint(self, part: str) -> bool:
        """False if the local one is damaged or gone."""
        path, inode = self._folder / part, 0
        try:
            if self._unusable.get(part) == (inode := path.stat().st_ino):
                return False
            files = _checkpoint_files(path)
            if self._index.parts.get(part, files) != files and Checkpoint(0, path).damage():
                raise _Changed  # Before the store's copy has made way for it.
            self._copy_part(part, files)
        except (_Changed, FileNotFoundError):
            self._unusable[part] = inode
            return False
        return True

    def _copy_folder(self, part: str) -> None:
        path = self._folder / part
        found = (file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file())
        names = [str(name) for name in found if not any(p.endswith(".partial") for p in name.parts)]
        files = {name: _describe(path / name) for name in names}
        if part == FINAL and files.items() <= self._index.parts.get(part, {}).items():
            return  # What the user has deleted from it stays in the store.
        try:
            if files:
                self._copy_part(part, files)
        except _Changed:
            message = f"{path} changed while it was being copied."
            raise UserError(message, code="mirror") from None

    def _copy_part(self, part: str, files: Files) -> None:
        index = self._index
        if index.parts.get(part) == files:
            return
        self._say(f"Copying {part}")
        if not index.parts.get(part, {}).items() <= files.items():  # Else it only gains files.
            self._withdraw([part])
        new = [name for name in files if name not in index.parts.get(part, ())]
        stale = {*index.unfinished.get(part, ())} - files.keys()
        index.unfinished[part] = sorted({*stale, *new})
        self._commit()

        def send(name: str) -> None:
            if self._sent.get(key := f"{part}/{name}") == files[name].sha256:
                return
            self._sent.pop(key, None)
            try:
                with (self._folder / key).open("rb") as source:
                    self._sent[key] = self._store.upload(source, key)
            except FileNotFoundError:
                raise _Changed from None
            if self._sent[key] != files[name].sha256:
                raise _Changed

        self._delete(part, stale | ({MANIFEST} & {*new}))
        self._store.each(send, [name for name in new if name != MANIFEST])
        self._confirm_ownership()
        self._store.each(send, {MANIFEST} & {*new})
        # A resume from this part needs the events up to it, so they go before the index.
        self._copy_records()
        index.parts[part] = files
        del index.unfinished[part]
        self._commit()
        self._sent.clear()

    def _copy_records(self) -> None:
        # A tracker's id lets a resume on another machine add to the same tracked run.
        states = sorted(self._folder.glob("trackers/*.json"))
        self._index.trackers = [str(path.relative_to(self._folder)) for path in states]

        def send(name: str) -> None:
            with suppress(FileNotFoundError):
                if self._records.get(name) != (version := _version(self._folder / name)):
                    with (self._folder / name).open("rb") as source:
                        self._store.replace(source, name)
                    self._records[name] = version

        self._store.each(send, [RUN_FILE, EVENTS, REPORT, *self._index.trackers])
        self._index.best_step = self._best_step()

    def _prune(self) -> None:
        listed = self._index.checkpoints()
        self._withdraw([listed[step] for step in listed.keys() - self._kept(listed)])

    def _withdraw(self, parts: Iterable[str]) -> None:
        """Take these parts off the list, and then delete their files."""
        index = self._index
        if listed := [part for part in parts if part in index.parts]:
            for part in listed:
                index.unfinished[part] = [*index.unfinished.get(part, ()), *index.parts.pop(part)]
            self._commit()
            self._delete_unfinished(listed)

    def _delete_unfinished(self, parts: Iterable[str] | None = None) -> None:
        for part in [*(self._index.unfinished if parts is None else parts)]:
            self._delete(part, self._index.unfinished[part])
            del self._index.unfinished[part]

    def _delete(self, part: str, names: Collection[str]) -> None:
        paths = [f"{part}/{name}" for name in names]
        for path in paths:
            self._sent.pop(path, None)
        if MANIFEST in names:  # First, so that what remains never passes for a checkpoint.
            self._store.delete(f"{part}/{MANIFEST}")
        self._store.each(self._store.delete, {*paths} - {f"{part}/{MANIFEST}"})
        folders = {
            posixpath.join(part, *name.split("/")[:depth])
            for name in names
            for depth in range(name.count("/") + 1)
        }
        for folder in sorted(folders, reverse=True):
            self._store.delete_if_empty(folder)

    def _commit(self, ended: str | None = None) -> None:
        self._confirm_ownership()
        self._index.ended = ended
        self._index.write(self._store, self._folder)

    def _confirm_ownership(self) -> None:
        """An upload may take an hour, in which another machine may have taken the run over."""
        if (stored := Index.read(self._store)) is None:
            if self._index.revision:  # The next try starts a new index, and sends everything.
                message = f"The mirror {self._store.url} was emptied or unmounted during the copy."
                raise UserError(message, "Check the store.", code="mirror")
        elif stored.revision != self._index.revision:
            index_to_extend(self._store, self._folder)


def check_start(store: Store, index: Index, folder: Path, start: int | None) -> list[Finding]:
    """A launch from the step `start` deletes later work, which must not be the only copy."""
    damaged = Receipt.read(folder).damaged.get(index.id, ())
    abandoned = History.of(folder).abandoned
    later = {
        step: part
        for step, part in index.checkpoints().items()
        if (start is None or step > start) and part not in damaged and step not in abandoned
    }
    if later:
        newest = Checkpoint(max(later), folder / later[max(later)])
        if start is not None and not newest.damage():  # So the user has chosen to go back.
            message = f"Going back to step {start:,} deletes from {store.url} the later "
            message += f"checkpoints, up to step {newest.step:,}, and final/."
            return [
                Finding("warning", "mirror", message, "To keep them, give another --mirror-to.")
            ]
        what = f"the checkpoint of step {newest.step:,}"
    elif (
        start is None
        and FINAL in index.parts.keys() - {*damaged, *abandoned}
        and not (folder / FINAL).exists()
    ):
        what = "final/"
    else:
        return []
    begin = "the beginning" if start is None else f"step {start:,}"
    message = f"The mirror {store.url} holds {what}, and a start from {begin} would replace it."
    resume = shlex.join(["toolkit", "resume", store.url, "--output-dir", "NEW"])
    fix = f"Give another --mirror-to, or go on from the mirror: {resume}"
    raise UserError(message, fix, code="mirror-taken")


def _checkpoint_files(path: Path) -> Files:
    """What its manifest lists, and the manifest. Files that a user has added are left out."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        sums = manifest.get("sha256", {})
        files = {
            inside(name): File(size, sums.get(name) or _describe(path / name).sha256)
            for name, size in manifest["files"].items()
        }
    except (ValueError, KeyError, AttributeError, TypeError):
        raise _Changed from None
    return files | {MANIFEST: _describe(path / MANIFEST)}


def _describe(path: Path) -> File:
    return File(path.stat().st_size, _sha256(path, _version(path)))


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def _version(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


@lru_cache(maxsize=2**14)
def _sha256(path: Path, _cache_key: tuple[int, ...]) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _milestones(folder: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), RunFolder(folder).events.open("rb") as stream:
        for line in stream:
            if not line.startswith(b'{"event": "metrics"'):
                with suppress(ValueError):
                    if isinstance(event := json.loads(line), dict):
                        yield event
