"""`mirror.json`, which says what is complete in a store, and which run folder may add to it.

Each write gives the index a new random revision, which the run folder notes beforehand in its
receipt. A folder may write only over a revision that it knows. So neither another run nor a stale
copy of this one can replace what the store holds.
"""

import fcntl
import io
import json
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, Field

from toolkit import UserError, read_versioned, write_versioned
from toolkit_mirror.store import Store

FORMAT_VERSION = 1
INDEX, RECEIPT, LOCK = "mirror.json", ".mirror.json", ".mirror.lock"
MANIFEST, RUN_FILE, EVENTS, REPORT = "checkpoint.json", "run.json", "events.jsonl", "report.html"
PREPARED, FINAL = "prepared", "final"
_CHECKPOINT = "checkpoints/step-"
_OF_A_RUN = {RUN_FILE, EVENTS, REPORT, PREPARED, FINAL, "checkpoints", "trackers"}


def inside(name: str) -> str:
    if "\0" in name or {"", ".", ".."} & {*name.split("/")}:
        raise ValueError("a file's name leads out of its folder")
    return name


_Name = Annotated[str, AfterValidator(inside)]
_Part = Annotated[str, Field(pattern=r"^(prepared|final|checkpoints/step-[0-9]{1,19})$")]
_Tracker = Annotated[str, Field(pattern=r"^trackers/"), AfterValidator(inside)]


class File(NamedTuple):
    size: int
    sha256: str


def _token() -> str:
    return uuid.uuid4().hex


class Index(BaseModel):
    """A *part* is a folder that is copied as a whole: a checkpoint, `prepared/` or `final/`."""

    id: str = Field(default_factory=_token)
    revision: str = ""
    folder: str = Field(pattern=r"^/[^\x00]*$")  # Where the run was when it last wrote.
    parts: dict[_Part, dict[_Name, File]] = {}
    # Files that are being uploaded or deleted. They are ours to delete, and are never fetched.
    unfinished: dict[_Part, list[_Name]] = {}
    trackers: list[_Tracker] = []
    best_step: int | None = None
    ended: str | None = None  # How the last launch ended, once all of it is in the store.

    @classmethod
    def read(cls, store: Store) -> Self | None:
        if (content := store.read(INDEX)) is None:
            return None
        try:
            stored = json.loads(content)
            if (version := stored["format_version"]) > FORMAT_VERSION:
                message = f"The mirror {store.url} has format version {version}; "
                message += f"this release reads up to {FORMAT_VERSION}."
                raise UserError(message, "Upgrade training-toolkit.", code="format-version")
            return cls.model_validate(stored)
        except (ValueError, KeyError, TypeError, RecursionError):
            fix = "Copy its files by hand to resume from them. To mirror a run, use another URL."
            raise UserError(f"{store.url}/{INDEX} is damaged.", fix, code="mirror") from None

    def write(self, store: Store, folder: Path) -> None:
        receipt, before = Receipt.read(folder), self.revision
        self.revision, self.folder = _token(), str(folder)
        receipt.revisions[self.id] = [before, self.revision]  # The write may or may not arrive.
        receipt.write(folder)
        stored = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        store.replace(io.BytesIO(json.dumps(stored).encode()), INDEX)

    def checkpoints(self) -> dict[int, str]:
        """The complete ones' parts by step, oldest first."""
        steps = {part: step_of(part) for part in self.parts}
        return dict(sorted((step, part) for part, step in steps.items() if step is not None))


def step_of(part: str) -> int | None:
    return int(part.removeprefix(_CHECKPOINT)) if part.startswith(_CHECKPOINT) else None


class Receipt(BaseModel):
    """What a run folder knows of its mirrors, by their ids."""

    revisions: dict[str, list[str]] = {}
    damaged: dict[str, list[str]] = {}  # The parts that a fetch could not use.

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / RECEIPT).exists():
            return cls()
        with read_versioned(folder / RECEIPT, FORMAT_VERSION) as stored:
            return cls.model_validate(stored)

    def write(self, folder: Path) -> None:
        write_versioned(folder / RECEIPT, FORMAT_VERSION, self.model_dump())


def index_to_extend(store: Store, folder: Path) -> Index:
    """The index that this run folder may write over. It is a new one if the store is free."""
    if store.url.startswith("file://"):
        there, here = Path(store.url.removeprefix("file://")).resolve(), folder.resolve()
        if there.is_relative_to(here) or here.is_relative_to(there):
            message = f"The mirror {store.url} and the run folder {folder} overlap."
            raise taken(message, store)
    if (index := Index.read(store)) is None:
        if found := sorted(store.names() & _OF_A_RUN):
            message = (
                f"The mirror {store.url} holds {found[0]}, which the toolkit did not put there."
            )
            raise UserError(message, "Give another --mirror-to.", code="mirror-taken")
        return Index(folder=str(folder))
    if index.revision in (known := Receipt.read(folder).revisions).get(index.id, ()):
        return index
    if index.id in known:
        message = f"The mirror {store.url} has been written by another copy of this run, "
        raise taken(f"{message}in {index.folder}{progress_of(index)}.", store)
    if index.ended in ("failed", "stopped") and index.parts.keys() <= {PREPARED}:
        return index.model_copy(update={"id": _token()})  # That run saved nothing.
    message = f"The mirror {store.url} holds another run, from {index.folder}{progress_of(index)}."
    raise taken(message, store)


def progress_of(index: Index) -> str:
    steps = index.checkpoints()
    return f", with checkpoints up to step {max(steps):,}" if steps else ""


def taken(message: str, store: Store) -> UserError:
    resume = shlex.join(["toolkit", "resume", store.url])
    fix = f"Give another --mirror-to, or go on from the mirror: {resume}"
    return UserError(message, fix, code="mirror-taken")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Only one process at a time copies a run folder, in either direction."""
    with (folder / LOCK).open("ab") as lock:
        with suppress(OSError):  # A file system with no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
