"""`events.jsonl`: the one channel from the workers to the terminal and the observers."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolkit.runs.folder import EVENTS_FILE
from toolkit.support.findings import Finding

Event = dict[str, Any]
SOURCE_LOSS = "loss/"  # In an `eval` event, the loss on one data source: this, and then its name.
EXITED = "trainer_ended"  # Why a run with no loop of ours completed.

# The fields that the display and the observers need in each event.
_REQUIRED = {
    "start": ("step",),
    "metrics": ("step", "loss"),
    "eval": ("step", "loss"),
    "checkpoint": ("step", "path"),
    "finding": ("severity", "code", "message", "fix"),
    "finish": ("status",),
}


class Metrics(dict[str, Any]):
    """A `metrics` or `eval` event as a dict, such as `metrics["lr"]`. Two are also attributes."""

    @property
    def step(self) -> int:
        return int(self["step"])

    @property
    def loss(self) -> float:
        return math.nan if self["loss"] is None else float(self["loss"])


@dataclass(frozen=True)
class Outcome:
    """How a launch ended.

    Attributes:
        status: "completed", "stopped" or "failed".
        step: The last step that it finished.
        reason: Such as "max_steps", "early_stopping", "SIGINT", or the error.
    """

    status: Literal["completed", "stopped", "failed"]
    step: int
    reason: str

    @classmethod
    def of(cls, event: Mapping[str, Any]) -> "Outcome":
        return cls(event["status"], event.get("step", 0), event.get("reason") or "")


def finding_of(event: Mapping[str, Any]) -> Finding:
    return Finding(*(event[name] for name in _REQUIRED["finding"]), scope=event.get("scope"))


def append_event(folder: Path, event: str, **fields: Any) -> None:
    if missing := [name for name in _REQUIRED.get(event, ()) if name not in fields]:
        raise ValueError(f"the event {event!r} needs the field {missing[0]!r}")
    # JSON has no NaN or infinity.
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
    line = json.dumps({"event": event, "time": time.time(), **finite}).encode() + b"\n"
    with (folder / EVENTS_FILE).open("ab", buffering=0) as stream:
        written = 0
        try:
            while written < len(line):
                written += stream.write(line[written:])
        except OSError:
            if written:  # A full disk took part of the line, which would swallow the next event.
                stream.truncate(stream.tell() - written)
            raise


def milestones(folder: Path) -> Iterator[Event]:
    """Every event but `metrics`, of which a run may have millions."""
    return (event for event, _ in EventReader(folder).read(with_metrics=False))


def last_finish(folder: Path) -> Event | None:
    finishes = [event for event in milestones(folder) if event["event"] == "finish"]
    return finishes[-1] if finishes else None


def last_completion(folder: Path) -> Event:
    """The `finish` event of the launch that wrote `final/`. Empty if there is none."""
    completions = [event for event in milestones(folder) if event.get("status") == "completed"]
    return completions[-1] if completions else {}


def final_step(folder: Path) -> int | None:
    """The step whose weights `final/` holds: the last, unless the run went back to its best."""
    completion = last_completion(folder)
    return completion.get("final_step", completion.get("step"))


def drop_torn_event(folder: Path) -> int:
    """Cut off a last line that a crash left unfinished. Returns the size of what remains."""
    if not (path := folder / EVENTS_FILE).exists():
        return 0
    with path.open("r+b") as stream:
        return stream.truncate(sum(len(line) for line in stream if line.endswith(b"\n")))


class EventReader:
    """Follows the file as it grows."""

    def __init__(self, folder: Path, offset: int = 0) -> None:
        self.path = folder / EVENTS_FILE
        self.offset = offset

    def read(self, with_metrics: bool = True) -> Iterator[tuple[Event, int]]:
        """The complete lines since the last call, each with the offset at which it ends."""
        if not self.path.exists():
            return
        with self.path.open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)  # A quick writer must not keep the caller here.
            stream.seek(self.offset)
            for line in stream:
                if self.offset + len(line) > size or not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                if not with_metrics and line.startswith(b'{"event": "metrics"'):
                    continue
                try:
                    event = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(event, dict) and "event" in event:
                    yield event, self.offset
