"""What a run folder says has happened: its curves, checkpoints, launches and findings."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.runs.best import Best
from toolkit.runs.events import Event, EventReader
from toolkit.runs.folder import RUN_FILE
from toolkit.runs.run import read_run_file
from toolkit.runs.status import read_status
from toolkit.support.findings import UserError

MOST_NOTES = 20
_DEAD = "dead"  # No process is left, and none recorded an end.
_LABELS = ("event", "time", "step", "max_steps")


class Curve:
    """Values in the order of their steps. Arrays take 16 bytes a point, and tuples over 100."""

    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, step: int, value: float) -> None:
        at = len(self.steps)
        if at and step < self.steps[-1]:
            at = bisect_left(self.steps, step)
        self.steps.insert(at, step)
        self.values.insert(at, value)

    def drop(self, first: int, last: int = 2**63) -> None:
        span = slice(bisect_left(self.steps, first), bisect_right(self.steps, last))
        del self.steps[span], self.values[span]


class _Log:
    """The events of one kind: each numeric field as a curve, where it is finite."""

    def __init__(self) -> None:
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.without_loss = Curve()
        self._last_step = -1

    def add(self, step: int, event: Event) -> None:
        if step <= self._last_step:  # A repeated step replaces the earlier event.
            for curve in (*self.curves.values(), self.without_loss):
                curve.drop(step, step)
        self._last_step = max(step, self._last_step)
        for name, value in event.items():
            if name not in _LABELS and _is_finite(value):
                self.curves[name].add(step, value)
        if not _is_finite(event.get("loss")):
            self.without_loss.add(step, 0)

    def drop_after(self, step: int) -> None:
        for curve in (*self.curves.values(), self.without_loss):
            curve.drop(step + 1)
        self._last_step = min(step, self._last_step)


@dataclass
class Stretch:
    """One launch of the workers, from its `start` event to its last."""

    first_step: int
    last_step: int
    began: float | None
    ended: float | None
    status: str = _DEAD
    reason: str = ""

    @property
    def seconds(self) -> float:
        return max(0, self.ended - self.began) if self.began and self.ended else 0


@dataclass
class History:
    folder: Path
    stored: dict[str, Any]  # run.json
    stretches: list[Stretch] = field(default_factory=list)
    _logs: dict[str, _Log] = field(default_factory=lambda: {"metrics": _Log(), "eval": _Log()})
    _checkpoints: set[int] = field(default_factory=set)
    findings: deque[Event] = field(default_factory=lambda: deque(maxlen=MOST_NOTES))  # The latest.
    finding_count: int = 0
    status: str = _DEAD
    best: Best | None = None
    max_steps: Any = None  # As the events have it, for a run whose settings do not.

    @classmethod
    def read(cls, folder: Path) -> "History":
        stored = read_run_file(folder / RUN_FILE)
        if not all(isinstance(stored.get(key, {}), dict) for key in ("settings", "versions")):
            message = f"{folder / RUN_FILE} is damaged: its settings or versions are no mapping."
            raise UserError(message, "Restore it from a copy.", code="damaged")
        history = cls(folder, stored, best=Best.find(folder))
        for event, _ in EventReader(folder).read():
            history._take(event)
        if history.stretches and history._finished:
            history.status = history.stretches[-1].status
        elif (now := read_status(folder)).live:
            history.status = now.state
            if history.stretches and now.state in ("running", "stopping"):
                history.stretches[-1].status = now.state
        return history

    @property
    def step(self) -> int:
        return self.stretches[-1].last_step if self.stretches else 0

    @property
    def checkpoints(self) -> list[int]:
        return sorted(self._checkpoints)

    @property
    def restarts(self) -> list[int]:
        """The steps that launches resumed from. Even the first may resume, from another run."""
        return [s.first_step for number, s in enumerate(self.stretches) if number or s.first_step]

    def pop_curves(self, kind: str) -> dict[str, Curve]:
        """The curves of the `metrics` or the `eval` events, which the history then forgets."""
        curves = self._logs[kind].curves
        return {name: curve for name in [*curves] if (curve := curves.pop(name))}

    def steps_without_loss(self) -> Sequence[int]:
        """Steps with a non-finite loss. An external trainer may go on after a NaN (null here)."""
        return self._logs["metrics"].without_loss.steps

    def _take(self, event: Event) -> None:
        kind, step = str(event["event"]), event.get("step")
        time = event["time"] if _is_finite(event.get("time")) else None
        if type(step) is not int or not 0 <= step < 2**63:
            if kind not in ("finding", "finish"):  # The only ones that may have no step.
                return
            step = self.step
        self.max_steps = event.get("max_steps", self.max_steps)
        if kind == "start":
            self._abandon_after(step)
        elif kind not in ("metrics", "eval", "checkpoint", "finding", "finish"):
            return
        # A launch that fails while it loads the model has a finish event and no start.
        if kind == "start" or not self.stretches or (kind == "finish" and self._finished):
            self.stretches.append(Stretch(step, step, time, time))
        if not self._finished:
            # A checkpoint that is saved in the background is announced after later steps.
            self.stretches[-1].last_step, self.stretches[-1].ended = max(step, self.step), time
        if kind in self._logs:
            self._logs[kind].add(step, event)
        elif kind == "checkpoint":
            self._checkpoints.add(step)
        elif kind == "finding":
            self.findings.append(event)
            self.finding_count += 1
        elif kind == "finish":
            self.stretches[-1].status = str(event.get("status"))
            self.stretches[-1].reason = str(event.get("reason") or "")

    @property
    def _finished(self) -> bool:
        return self.stretches[-1].status != _DEAD

    def _abandon_after(self, step: int) -> None:
        """Drop the events after `step`, which a resume from that step supersedes."""
        for log in self._logs.values():
            log.drop_after(step)
        self._checkpoints = {at for at in self._checkpoints if at <= step}


def _is_finite(value: Any) -> bool:
    # NaN fails the comparison, and so does what would overflow when it is summed.
    return type(value) in (float, int) and -1e300 < value < 1e300
