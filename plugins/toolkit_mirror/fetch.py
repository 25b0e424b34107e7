"""Makes a run folder from a mirror, for `toolkit resume URL`."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from toolkit import RunFolder, UserError, size_text
from toolkit_mirror.index import (
    EVENTS,
    FINAL,
    INDEX,
    LOCK,
    PREPARED,
    RECEIPT,
    REPORT,
    RUN_FILE,
    Index,
    Receipt,
    locked,
)
from toolkit_mirror.store import Store
from toolkit_mirror.upload import History

_STAGING = ".mirror.partial"
_ELSEWHERE = "Give another --output-dir."


def fetch(url: str, folder: Path | None, say: Callable[[str], None]) -> Path:
    store = Store(url)
    if (index := Index.read(store)) is None:
        fix = "Give the URL that the run had as --mirror-to."
        raise UserError(f"{url} holds no mirror of a run: it has no {INDEX}.", fix, code="mirror")
    folder = folder or _default_folder(index)
    is_new = not folder.exists()
    try:
        if not (folder / LOCK).exists():  # Do not leave even a lock in another's folder.
            _is_here(folder, index, url)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):  # Each node may be running this command.
            if _is_here(folder, index, url):
                say(f"{folder} holds this run already, so nothing is fetched.")
                return folder
            try:
                _Fetch(store, index, folder, say).run()
            except BaseException:
                store.halted.set()
                shutil.rmtree(folder / _STAGING, ignore_errors=True)
                (folder / LOCK).unlink()
                if is_new:
                    with suppress(OSError):
                        folder.rmdir()
                raise
    except OSError as error:
        message = f"Cannot fetch the run into {folder}: {error.strerror}."
        raise UserError(message, _ELSEWHERE, code="output-dir") from None
    return folder


def _default_folder(index: Index) -> Path:
    before = Path(index.folder)
    if os.access(before, os.W_OK) or os.access(before.parent, os.W_OK):
        return before
    return Path("outputs", before.name.strip(".") or "run").absolute()


def _is_here(folder: Path, index: Index, url: str) -> bool:
    """Whether the folder has all that the mirror has. Raises if it holds anything else."""
    if not folder.exists() or {p.name for p in folder.iterdir()} <= {LOCK, _STAGING, "lost+found"}:
        return False
    known, here = Receipt.read(folder), RunFolder(folder)
    if not (index.id in known.revisions and here.has_run):
        what = "another run" if here.has_run else "other files"
        raise UserError(
            f"{folder} holds {what}, so {url} was not fetched.", _ELSEWHERE, code="output-dir"
        )
    damaged = known.damaged.get(index.id, ())
    there = max((s for s, part in index.checkpoints().items() if part not in damaged), default=0)
    newest = max((checkpoint.step for checkpoint in here.checkpoints()), default=0)
    if index.revision not in known.revisions[index.id] or newest < there:
        message = f"{folder} holds an older copy of the run than {url}."
        raise UserError(message, "Move it away, or give another --output-dir.", code="output-dir")
    return True


class _Fetch:
    """Downloads into a hidden folder inside the run folder, and moves `run.json` out of it last."""

    def __init__(
        self, store: Store, index: Index, folder: Path, say: Callable[[str], None]
    ) -> None:
        self._store, self._index, self._folder, self._say = store, index, folder, say
        self._staging = folder / _STAGING
        self._damaged: list[str] = []

    def run(self) -> None:
        index, staging = self._index, self._staging
        self._say(f"Fetching {self._store.url} into {self._folder}")
        shutil.rmtree(staging, ignore_errors=True)
        records = [RUN_FILE, EVENTS, REPORT, *index.trackers]
        self._store.each(lambda name: self._store.download(name, staging / name), records)
        self._point_at_the_mirror()
        self._checkpoints()
        for part in {PREPARED, FINAL} & index.parts.keys():
            self._part(part)
        if index.ended != "completed" or FINAL in self._damaged:
            self._reopen()
        Receipt(revisions={index.id: [index.revision]}, damaged={index.id: self._damaged}).write(
            staging
        )
        for entry in sorted(
            staging.iterdir(), key=lambda e: (e.name == RUN_FILE, e.name != RECEIPT)
        ):
            entry.rename(self._folder / entry.name)
        staging.rmdir()

    def _point_at_the_mirror(self) -> None:
        """The store may have been copied or mounted elsewhere since the run wrote its URL."""
        path = self._staging / RUN_FILE
        try:
            stored = json.loads(path.read_bytes())
            stored["settings"]["mirror_to"] = self._store.url
            stored["given"] = sorted({*stored["given"], "mirror_to"})
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            message = f"{self._store.url}/{RUN_FILE} is missing or damaged."
            fix = "Copy a checkpoint by hand, and give it to --resume-from-checkpoint."
            raise UserError(message, fix, code="mirror") from None
        path.write_text(json.dumps(stored, indent=2) + "\n")

    def _checkpoints(self) -> None:
        """The newest intact one, and the best before it."""
        if not (listed := self._index.checkpoints()):
            return self._say("The mirror has no checkpoint yet.")
        newest = next((step for step in reversed(listed) if self._part(listed[step])), None)
        if newest is None:
            fix = "Restore one from another copy, or start again with another --mirror-to."
            raise UserError(
                f"Every checkpoint in {self._store.url} is damaged.", fix, code="mirror"
            )
        usable = [step for step in listed if step <= newest]
        best = self._index.best_step, History.of(self._staging).best_among(usable)
        for step in usable[:-1]:
            if step in best:
                self._part(listed[step])
        return None

    def _part(self, part: str) -> bool:
        """False, with nothing left of it, if it is damaged."""
        files, problems = self._index.parts[part], list[str]()
        size, free = sum(file.size for file in files.values()), shutil.disk_usage(self._folder).free
        if size > free:
            message = (
                f"{part} takes {size_text(size)}, and {self._folder} has {size_text(free)} free."
            )
            raise UserError(message, _ELSEWHERE, code="disk")
        self._say(f"Fetching {part} ({size_text(size)})")

        def download(name: str) -> None:
            if problems:
                return
            for _ in range(
                2
            ):  # A damaged part is deleted from the store, so one read is not proof.
                found = self._store.download(f"{part}/{name}", self._staging / part / name)
                if found == files[name].sha256:
                    return
            problems.append(f"{name} {'does not match its checksum' if found else 'is missing'}")

        self._store.each(download, files)
        if problems:
            self._say(f"{part} is damaged in the mirror, and is left out: {problems[0]}.")
            shutil.rmtree(self._staging / part)
            self._damaged.append(part)
        return not problems

    def _reopen(self) -> None:
        """The events may say that the run completed, although its last files never arrived."""
        with suppress(FileNotFoundError), (self._staging / EVENTS).open("r+b") as stream:
            end, last = 0, b""
            for last in stream:
                end += len(last)
            with suppress(ValueError, AttributeError):
                if json.loads(last).get("status") == "completed":
                    stream.truncate(end - len(last))
