"""What a run folder says has happened: its curves, checkpoints, launches and findings."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit.runs.events import Event, EventReader
from toolkit.runs.folder import RUN_FILE
from toolkit.runs.run import read_run_file
from toolkit.runs.status import read_status
from toolkit.support.findings import UserError

Point = tuple[int, float]  # A step and its value.

_DEAD = "dead"  # No process is left, and none recorded an end.
_LABELS = ("event", "time", "step")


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
    # By kind and step, so that a step replayed after a resume replaces the earlier event.
    _events: dict[str, dict[int, Event]] = field(
        default_factory=lambda: {"metrics": {}, "eval": {}, "checkpoint": {}}
    )
    findings: list[Event] = field(default_factory=list)
    status: str = _DEAD

    @classmethod
    def read(cls, folder: Path) -> "History":
        stored = read_run_file(folder / RUN_FILE)
        if not all(isinstance(stored.get(key, {}), dict) for key in ("settings", "versions")):
            message = f"{folder / RUN_FILE} is damaged: its settings or versions are no mapping."
            raise UserError(message, "Restore it from a copy.", code="damaged")
        history = cls(folder, stored)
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
        return sorted(self._events["checkpoint"])

    @property
    def restarts(self) -> list[int]:
        """The steps that launches resumed from. Even the first may resume, from another run."""
        return [s.first_step for number, s in enumerate(self.stretches) if number or s.first_step]

    def curves(self, kind: str) -> dict[str, list[Point]]:
        """Each numeric field of the `metrics` or the `eval` events, where it is finite."""
        events = sorted(self._events[kind].items())
        names = dict.fromkeys(chain.from_iterable(event for _, event in events))
        curves = {
            name: [(step, event[name]) for step, event in events if _is_finite(event.get(name))]
            for name in names
            if name not in _LABELS
        }
        return {name: points for name, points in curves.items() if points}

    def steps_without_loss(self) -> list[int]:
        """Steps with a non-finite loss. An external trainer may go on after a NaN (null here)."""
        logged = self._events["metrics"].items()
        return sorted(step for step, event in logged if not _is_finite(event.get("loss")))

    def _take(self, event: Event) -> None:
        kind, step = str(event["event"]), event.get("step")
        time = event["time"] if _is_finite(event.get("time")) else None
        if type(step) is not int:
            if kind not in ("finding", "finish"):  # The only ones that may have no step.
                return
            step = self.step
        if kind == "start":
            self._abandon_after(step)
        elif kind not in (*self._events, "finding", "finish"):
            return
        # A launch that fails while it loads the model has a finish event and no start.
        if kind == "start" or not self.stretches or (kind == "finish" and self._finished):
            self.stretches.append(Stretch(step, step, time, time))
        if not self._finished:
            # A checkpoint that is saved in the background is announced after later steps.
            self.stretches[-1].last_step, self.stretches[-1].ended = max(step, self.step), time
        if kind in self._events:
            self._events[kind][step] = event
        elif kind == "finding":
            self.findings.append({**event, "step": step})
        elif kind == "finish":
            self.stretches[-1].status = str(event.get("status"))
            self.stretches[-1].reason = str(event.get("reason") or "")

    @property
    def _finished(self) -> bool:
        return self.stretches[-1].status != _DEAD

    def _abandon_after(self, step: int) -> None:
        """Drop the events after `step`, which a resume from that step supersedes."""
        for kind, events in self._events.items():
            self._events[kind] = {at: event for at, event in events.items() if at <= step}


def _is_finite(value: Any) -> bool:
    # NaN fails the comparison, and so does what would overflow when it is summed.
    return type(value) in (float, int) and -1e300 < value < 1e300
