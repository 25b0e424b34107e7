"""MindSpeed's worker processes on this node, and their logs."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from toolkit import Run, RunFolder
from toolkit_megatron.settings import PretrainSettings

MARK = "TOOLKIT_MINDSPEED_RUN"
ENDED = "ended"  # A file among a node's logs, once its workers have ended.
_SPAWN_SECONDS = 2  # From when msrun opens a worker's log to when that worker is surely running.


def log_folder(run: Run[PretrainSettings], node_rank: int) -> Path:
    return RunFolder(run.folder).logs / f"msrun-{node_rank}"


def rank_log(run: Run[PretrainSettings], rank: int) -> Path:
    return log_folder(run, rank // run.settings.nproc) / f"worker_{rank}.log"


class Workers:
    def __init__(self, run: Run[PretrainSettings]) -> None:
        node, self._count = run.settings.node_rank, run.settings.nproc
        self.mark = f"{node}:{run.folder.resolve()}"
        """The value of `MARK` in every process of this node's launch."""
        self._last_log = rank_log(run, (node + 1) * self._count - 1)
        self._all: list[psutil.Process] = []
        self._spawned_at: float | None = None
        self._abandoned = False

    def running(self) -> list[psutil.Process]:
        """The workers. msrun makes each a session leader, unlike its scheduler and data loaders."""
        found = []
        for process, role in self._marked():
            with suppress(OSError):
                if role == "MS_WORKER" and os.getsid(process.pid) == process.pid:
                    found.append(process)
        return found

    def have_ended(self) -> bool:
        """msrun kills a node's other workers within a second of one's failure."""
        if self._all:
            return not any(map(_is_alive, self._all))
        if self._abandoned or not self._last_log.exists():
            return self._abandoned
        self._spawned_at = self._spawned_at or time.monotonic()
        running = self.running()
        self._all = running if len(running) == self._count else []
        return not running and time.monotonic() - self._spawned_at > _SPAWN_SECONDS

    def stop(self) -> None:
        """Signals only the workers: msrun kills them on SIGINT, and orphans them on SIGTERM."""
        running = self.running()
        if len(running) < self._count and not self._all:
            self._abandoned = True  # Nothing has begun, so nothing can be lost.
            return self.kill()
        self._all = self._all or running
        for worker in running:
            with suppress(psutil.Error):
                worker.terminate()

    def kill(self) -> None:
        for _ in range(3):  # msrun may start one more meanwhile.
            for process, _role in self._marked():
                with suppress(psutil.Error):
                    process.kill()

    def _marked(self) -> list[tuple[psutil.Process, str | None]]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (env := process.environ()).get(MARK) == self.mark:
                    found.append((process, env.get("MS_ROLE")))
        return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
