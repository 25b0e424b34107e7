"""Follows a MindSpeed job, and judges how it ended: msrun's own status says little."""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolkit import Run, UserError
from toolkit_megatron.engines.mindspeed.guard import Guard
from toolkit_megatron.engines.mindspeed.saves import discard, follow, new_partial, release
from toolkit_megatron.engines.mindspeed.workers import ENDED, Workers, log_folder, rank_log
from toolkit_megatron.saved.export import write_model_files
from toolkit_megatron.settings import PretrainSettings
from toolkit_megatron.weights.folder import WeightsFolder
from toolkit_megatron.weights.hugging_face import write_safetensors

Event = dict[str, Any]

_SIGNALLED = "exiting program after receiving SIGTERM"
_STRAGGLING_SECONDS = 120  # How long node 0's workers may outlive another node's.
_LAST_WORDS_SECONDS = 3
_TRACEBACK = "Traceback (most recent call last):"
_TAIL_BYTES = 1 << 16


class Watcher:
    def __init__(self, run: Run[PretrainSettings], guard: Guard) -> None:
        self._run, self._settings, self._guard = run, run.settings, guard
        self._first = self._saved = run.resume.step if run.resume else 0
        self._workers, self._trainer = Workers(run), follow(run)
        # Until another node starts, its folder holds an earlier launch's files.
        self._earlier = {path: _stamp(path) for path in run.folder.glob("logs/msrun-*/*")}
        self._other_ended_at: float | None = None
        self._started = self._asked_to_stop = self._finished = False

    def stop(self, _msrun: int) -> None:
        self._asked_to_stop = True
        self._workers.stop()

    def poll(self) -> Iterator[Event]:
        if self._finished:
            return
        if not self._started:
            self._started = True
            sizes = {"world_size": self._settings.world_size, "max_steps": self._settings.max_steps}
            yield {"event": "start", "step": self._first, **sizes}
        # Check before reading the logs, so that the workers' last lines are not missed.
        ended = self._workers.have_ended() or self._another_node_is_lost()
        for event in self._trainer.poll():
            if event["event"] == "checkpoint":
                if self._saved > self._first:
                    release(self._run, self._saved)
                self._saved = event["step"]
            yield event
        if ended:
            self._finished = True
            self._guard.dismiss()
            status, reason = self._verdict()
            step = max(self._trainer.step, self._saved)
            yield {"event": "finish", "status": status, "step": step, "reason": reason}

    def _another_node_is_lost(self) -> bool:
        """This node's workers would wait for it until their collectives time out."""
        others = (log_folder(self._run, node) / ENDED for node in range(1, self._settings.nnodes))
        if not any(map(self._is_new, others)):
            return False
        self._other_ended_at = self._other_ended_at or time.monotonic()
        waited = time.monotonic() - self._other_ended_at
        return waited > _STRAGGLING_SECONDS or (
            waited > _LAST_WORDS_SECONDS and bool(self._error())
        )

    def _verdict(self) -> tuple[str, str]:
        saved, step, first_log = self._saved, self._trainer.step, rank_log(self._run, 0)
        if saved >= self._settings.max_steps:
            return self._complete()
        # Only logged steps are known here, so trust MindSpeed's log that it saved the last one.
        signalled = self._is_new(first_log) and _SIGNALLED in _tail(first_log)
        at_stop = saved == self._settings.stop_at_step and saved > self._first
        if saved >= step and (signalled or at_stop):
            discard(self._run)
            return "stopped", "stop_at_step" if at_stop else "SIGTERM"
        if error := self._error():
            return "failed", error
        if self._asked_to_stop and step == self._first:
            return "stopped", "SIGTERM"
        problem = f"MindSpeed ended after step {step} with no save, and no error in its logs"
        return "failed", f"{problem}.\nSee {log_folder(self._run, 0).parent}"

    def _error(self) -> str | None:
        """The earliest error in any rank's log, since it caused the others."""
        logs = enumerate(rank_log(self._run, rank) for rank in range(self._settings.world_size))
        for _, rank, path in sorted((_stamp(p), rank, p) for rank, p in logs if self._is_new(p)):
            if error := _last_error(path):
                return f"Rank {rank}: {error}\nSee {path}"
        return None

    def _complete(self) -> tuple[str, str]:
        assert self._trainer.checkpoint
        discard(self._run)
        try:
            partial = new_partial(self._run.folder, "final")
            last = self._trainer.checkpoint.path
            weights = WeightsFolder(last, "megatron").open(self._settings)
            write_safetensors(weights, self._settings, partial)
            write_model_files(self._run, partial, weights.number("norm.weight").name)
            self._run.add_final(partial)
        except (UserError, OSError) as error:
            return "failed", f"Training ended and its checkpoint stands, but final/ failed: {error}"
        return "completed", "max_steps"

    def _is_new(self, path: Path) -> bool:
        return _stamp(path) not in (0, self._earlier.get(path))


def _last_error(path: Path) -> str | None:
    """The exception of the log's last traceback, or what argparse refused."""
    text = _tail(path)
    if _TRACEBACK in text:
        after = text.rpartition(_TRACEBACK)[2].splitlines()
        return next((line[:500] for line in after if line and not line.startswith(" ")), None)
    refusal = re.search(r"^\S+\.py: error: .*", text, re.MULTILINE)
    return refusal[0][:500] if refusal else None


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")


def _stamp(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
