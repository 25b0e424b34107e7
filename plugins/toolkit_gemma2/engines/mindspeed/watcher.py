"""Follows a MindSpeed job, and judges how it ended: msrun's own status says little."""

import os
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit import Run, UserError
from toolkit_gemma2.engines.mindspeed import guard, log, workers
from toolkit_gemma2.engines.mindspeed.saves import Saves, discard
from toolkit_gemma2.export import write_model_files
from toolkit_gemma2.settings import Gemma2Settings
from toolkit_gemma2.weights.hugging_face import write_safetensors
from toolkit_gemma2.weights.source import Source

Event = dict[str, Any]

_SPAWN_SECONDS = 2  # From when msrun opens a worker's log to when that worker is surely running.
_SIGNALLED = "exiting program after receiving SIGTERM"


def log_folder(run: Run[Gemma2Settings], node_rank: int) -> Path:
    return run.folder / "logs" / f"msrun-{node_rank}"


class Watcher:
    def __init__(self, run: Run[Gemma2Settings]) -> None:
        self._run, self._settings = run, run.settings
        self._mark = workers.mark(run.folder, run.settings.node_rank)
        self._first = self._step = run.resume.step if run.resume else 0
        self._saves = Saves(run, self._first)
        self._metrics = log.Follower(self._log(run.settings.world_size - 1))  # The last rank's.
        self._began = time.time()
        self._workers: list[Any] = []
        self._spawned_at: float | None = None
        self._guard: guard.Guard | None = None
        self._asked_to_stop = self._aborted = self._finished = False
        self._evaluated: set[int] = set()

    def stop(self, msrun: int) -> None:
        self._asked_to_stop = True
        running = workers.find(self._mark)
        if len(running) < self._settings.nproc and not self._workers:
            self._aborted = True  # Nothing has begun, so nothing can be lost.
            with suppress(OSError):
                os.killpg(msrun, signal.SIGKILL)
        workers.ask_to_save(running)

    def poll(self) -> Iterator[Event]:
        if self._finished:
            return
        if self._guard is None:
            self._guard = guard.Guard(self._run)
            sizes = {"world_size": self._settings.world_size, "max_steps": self._settings.max_steps}
            yield {"event": "start", "step": self._first, **sizes}
        ended = self._has_ended()  # Before reading, so that their last words are not missed.
        tokens = self._settings.global_batch_size * self._settings.seq_length
        for event in filter(None, (log.parse(line, tokens) for line in self._metrics.lines())):
            self._step = event["step"]
            if event["event"] == "metrics" or self._step not in self._evaluated:
                yield event
            if event["event"] == "eval":
                self._evaluated.add(self._step)
        for saved in self._saves.adopt():
            path = str(saved.path.relative_to(self._run.folder))
            yield {"event": "checkpoint", "step": saved.step, "path": path}
        if ended:
            self._finished = True
            self._guard.dismiss()
            status, reason = self._verdict()
            step = max(self._step, self._saves.step)
            yield {"event": "finish", "status": status, "step": step, "reason": reason}

    def _has_ended(self) -> bool:
        """msrun kills a node's other workers within a second of one's failure."""
        if self._workers:
            return not any(map(workers.is_alive, self._workers))
        if not self._log(self._settings.nproc - 1).exists():
            return self._aborted
        self._spawned_at = self._spawned_at or time.monotonic()
        running = workers.find(self._mark)
        self._workers = running if len(running) == self._settings.nproc else []
        return self._aborted or (
            not running and time.monotonic() - self._spawned_at > _SPAWN_SECONDS
        )

    def _verdict(self) -> tuple[str, str]:
        settings, saved = self._settings, self._saves.step
        paths = enumerate(map(self._log, range(settings.world_size)))
        logs = sorted((path.stat().st_mtime, rank, path) for rank, path in paths if path.exists())
        if saved >= settings.max_steps:
            return self._complete()
        signalled = self._asked_to_stop or (logs and _SIGNALLED in log.tail(self._log(0)))
        at_stop = saved == settings.stop_at_step and saved > self._first
        if saved >= self._step and (signalled or at_stop):
            discard(self._run)
            return "stopped", "stop_at_step" if at_stop else "SIGTERM"
        # The earliest error is the cause. Another node's log may be an earlier launch's.
        for written, rank, path in logs:
            is_recent = rank < settings.nproc or written > self._began
            if is_recent and (error := log.last_error(path)):
                return "failed", f"Rank {rank}: {error}\nSee {path}"
        problem = f"MindSpeed ended after step {self._step} with no save, and no error in its logs"
        return "failed", f"{problem}.\nSee {log_folder(self._run, 0)}"

    def _complete(self) -> tuple[str, str]:
        assert self._saves.last
        discard(self._run)
        partial, final = self._run.folder / ".final.partial", self._run.folder / "final"
        try:
            partial.mkdir(exist_ok=True)
            weights = Source(self._saves.last.path, "megatron").open(self._settings)
            write_safetensors(weights, self._settings, partial)
            write_model_files(self._run, partial, weights.number("norm.weight").name)
            shutil.rmtree(final, ignore_errors=True)
            partial.rename(final)
        except (UserError, OSError) as error:
            return "failed", f"Training ended and its checkpoint stands, but final/ failed: {error}"
        return "completed", "max_steps"

    def _log(self, rank: int) -> Path:
        return log_folder(self._run, rank // self._settings.nproc) / f"worker_{rank}.log"
