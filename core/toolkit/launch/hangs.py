"""Notices that a node's workers have stopped making progress, and finds out where they are."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from toolkit.launch.processes import ProcessTree
from toolkit.runs.control import Control, rank_log
from toolkit.runs.signals import STACK_SIGNAL
from toolkit.support.findings import Finding

STARTUP_SECONDS = 600  # Building and loading a model may take far longer than any step.
_ANSWER_SECONDS = 3
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Stopwatch:
    """Measures how long a value has been unchanged, excluding time spent suspended."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds, self._read_at = 0.0, time.monotonic()

    def unchanged_for(self, value: object) -> float:
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._read_at, 2) if value == self._value else 0
        self._value, self._read_at = value, now
        return self._seconds


class Hangs:
    def __init__(self, control: Control, tree: ProcessTree, timeout: float) -> None:
        self._control, self._tree, self._timeout = control, tree, timeout
        self._still = Stopwatch()

    def check(self, workers_alive: int) -> list[Finding]:
        progress = self._control.progress()
        limit = self._timeout if progress else max(self._timeout, STARTUP_SECONDS)
        seconds = self._still.unchanged_for((progress, workers_alive))
        if not (self._timeout and workers_alive and seconds > limit):
            return []
        ranks_at: dict[str, list[str]] = {}
        for rank, place in self.collect_stacks().items():
            ranks_at.setdefault(place, []).append(str(rank))
        # The smallest group first: the other ranks are probably waiting for it.
        lines = [
            f"Rank {', '.join(ranks)}: {place}"
            for place, ranks in sorted(ranks_at.items(), key=lambda item: len(item[1]))
        ]
        message = "\n".join([f"The run hangs: no progress for {limit:g} seconds.", *lines])
        fix = (
            f"Each rank's stack ends its log, in {rank_log(self._control.folder, 0).parent}. "
            "If a step or a save does take this long, raise --hang-timeout."
        )
        return [Finding("error", "hang", message, fix)]

    def collect_stacks(self) -> dict[int, str]:
        """Make each running worker log its stack. Returns the innermost frame by rank."""
        workers = self._control.workers()
        ranks = {state.pid: state.rank for state, up in workers if up and state.state == "running"}
        asked = {}
        # Signal only our own processes: a pid reported from a container may be another's here.
        for process in self._tree.members() if ranks else ():
            if (rank := ranks.get(process.pid)) is not None:
                with suppress(psutil.Error, OSError):
                    log = rank_log(self._control.folder, rank)
                    asked[rank] = log, log.stat().st_size
                    process.send_signal(STACK_SIGNAL)
                    process.resume()  # A stopped process answers only once it runs.
        deadline = time.monotonic() + _ANSWER_SECONDS
        places: dict[int, str | None] = {}
        while asked and time.monotonic() < deadline:
            time.sleep(0.1)
            before, places = places, {rank: _place(*asked[rank]) for rank in sorted(asked)}
            if all(places.values()) and places == before:
                break
        return {rank: place or "it does not answer" for rank, place in places.items()}


def _place(log: Path, start: int) -> str | None:
    """The innermost frame of the main thread, whose stack comes last."""
    with suppress(OSError), log.open("rb") as stream:
        stream.seek(start)
        stack = stream.read().decode(errors="replace").rpartition("most recent call first")[2]
        if frame := _FRAME.search(stack):
            return f"in {frame[3]} ({Path(frame[1]).name}, line {frame[2]})"
    return None
