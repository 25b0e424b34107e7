"""The lock and status files through which one node's driver and workers coordinate.

Each process holds a lock for as long as it lives. The kernel drops it however the process dies,
and unlike a process id it means the same in every container.
"""

import fcntl
import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Literal

from toolkit.runs.folder import RunFolder
from toolkit.support import files
from toolkit.support.findings import Finding, UserError

NODE_VARIABLE = "TOOLKIT_NODE_RANK"


class Stop(IntEnum):
    """Why a run is asked to stop. Workers exchange it as an int; a signal keeps its number."""

    SIGHUP = signal.SIGHUP
    SIGINT = signal.SIGINT
    SIGTERM = signal.SIGTERM
    DRIVER_DIED = 100
    LAUNCHER_DIED = 101
    TOOLKIT_STOP = 102

    @property
    def reason(self) -> str:
        return self.name if self.name.startswith("SIG") else self.name.lower().replace("_", " ")

    @property
    def exit_code(self) -> int:
        if self is Stop.TOOLKIT_STOP:  # As for Ctrl+C: SIGTERM's code would requeue a Slurm job.
            return Stop.SIGINT.exit_code
        return 128 + self if self.name.startswith("SIG") else 1


@dataclass(frozen=True)
class WorkerState:
    rank: int
    state: Literal["running", "done", "failed"]
    errors: list[tuple[str, str]] = field(default_factory=list)  # Each a message and its fix.
    code: str = "worker"  # The errors' finding code. "worker" means a crash.
    pid: int = field(default_factory=os.getpid)
    time: float = field(default_factory=time.time)


def rank_log(folder: Path, rank: int) -> Path:
    return RunFolder(folder).logs / f"rank-{rank}.log"


class Control:
    def __init__(self, folder: Path, node_rank: int) -> None:
        self.folder = folder
        self.path = folder / ".control" / f"node-{node_rank}"
        self.endings = folder / ".control" / "failures"  # Shared by all nodes: one place to poll.
        self._leads = node_rank == 0

    def is_live(self) -> bool:
        return any(_is_locked(lock) for lock in self.path.glob("*.lock"))

    def claim(self) -> None:
        """Become the folder's driver until this process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.is_live() or not _lock(self.path / "driver.lock"):
            raise self.in_use()
        self.endings.mkdir(exist_ok=True)
        (self.path / "stop").unlink(missing_ok=True)

    def reset(self) -> None:
        """Clear the last launch's state."""
        endings = self.endings.glob("*") if self._leads else ()
        for stale in (*self.path.glob("rank-*"), *endings):
            stale.unlink(missing_ok=True)
        if self.written_stop() is not Stop.TOOLKIT_STOP:
            (self.path / "stop").unlink(missing_ok=True)

    def request_stop(self, why: Stop) -> None:
        files.write_text(self.path / "stop", why.name)

    def written_stop(self) -> Stop | None:
        try:
            return Stop[(self.path / "stop").read_text()]
        except (OSError, KeyError):
            return None

    def stop_request(self) -> Stop | None:
        return self.written_stop() or (Stop.DRIVER_DIED if self.has_driver() is False else None)

    def has_driver(self) -> bool | None:
        """None where the file system cannot tell."""
        return _is_locked(self.path / "driver.lock")

    def mark_progress(self, rank: int) -> None:
        with suppress(OSError):
            (self.path / f"rank-{rank}.progress").touch()

    def progress(self) -> int:
        """A number that changes as the workers make progress. It is 0 until training begins."""
        return sum(path.stat().st_mtime_ns for path in self.path.glob("rank-*.progress"))

    def enrol(self, rank: int) -> None:
        """Announce this process as a worker."""
        _lock(self.path / f"rank-{rank}.lock")
        self.report(WorkerState(rank, "running"))

    def report(self, state: WorkerState) -> None:
        name = f"rank-{state.rank}.json"
        if state.state == "failed":
            files.write_json(self.endings / name, asdict(state))
        files.write_json(self.path / name, asdict(state))

    def note_full_disk(self) -> None:
        """Record a full disk with an empty file, since a failure report may not fit."""
        with suppress(OSError):
            (self.endings / "disk-full").touch()

    def met_full_disk(self) -> bool:
        """Whether any node filled the disk in this launch, even if space was freed since."""
        return (self.endings / "disk-full").exists() or files.is_disk_full(self.folder)

    def failures(self) -> list[WorkerState]:
        """Failed workers of all nodes, earliest first. Stale until a worker has enrolled."""
        paths = self.endings.glob("rank-*.json")
        found = [WorkerState(**json.loads(path.read_bytes())) for path in paths]
        return sorted(found, key=lambda state: state.time)

    def workers(self) -> list[tuple[WorkerState, bool]]:
        """Each enrolled worker's last report, and whether it is alive."""
        found = []
        for path in sorted(self.path.glob("rank-*.json")):
            # The lock is tested first, so a dead worker's report is its final one.
            alive = _is_locked(path.with_suffix(".lock")) is not False
            found.append((WorkerState(**json.loads(path.read_bytes())), alive))
        return found

    def in_use(self) -> UserError:
        return UserError(
            f"A run is still using {self.folder}.",
            "Wait for it or stop it, or choose another --output-dir.",
            code="folder-in-use",
        )


def _lock(path: Path) -> bool:
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    for _ in range(20):  # Someone who is only testing the lock holds it for an instant.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
            continue
        except OSError:
            pass  # A file system with no locks: the run goes on without this guard.
        _held.append(descriptor)
        return True
    os.close(descriptor)
    return False


def _forget_locks() -> None:
    """A forked child, such as a data loader, must not make its dead parent look alive."""
    while _held:
        os.close(_held.pop())


_held: list[int] = []  # A lock lasts as long as its descriptor stays open.
os.register_at_fork(after_in_child=_forget_locks)


def _is_locked(path: Path) -> bool | None:
    """None where the file system cannot tell."""
    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def disk_full(folder: Path) -> Finding:
    message = f"The disk of {folder} is full. The earlier checkpoints are intact."
    fix = "Free some space and resume. --keep-checkpoints N limits what a run holds."
    return Finding("error", "disk-full", message, fix)
