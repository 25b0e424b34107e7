"""The interface that each tracker implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toolkit import Finding, Outcome, Run, Settings


@dataclass(frozen=True)
class Point:
    """The numbers of one event."""

    split: Literal["train", "eval"]
    step: int
    time: float
    values: dict[str, float]

    @property
    def tagged(self) -> dict[str, float]:
        return {f"{self.split}/{name}": value for name, value in self.values.items()}


class Tracker(ABC):
    """A session with a tracker. Each imports its library only when it is used."""

    def __init__(self, run: Run[Settings]) -> None:
        self.run = run

    @abstractmethod
    def libraries(self) -> list[str]:
        """The modules that it will import."""

    def check(self) -> Iterator[Finding]:
        """For preflight, once the libraries are known to be installed."""
        yield from ()

    @abstractmethod
    def open(self, run_id: str | None) -> str:
        """Continue the tracker's run `run_id`, or begin one. Returns its id."""

    @abstractmethod
    def send(self, points: Sequence[Point]) -> None:
        """When this returns, the tracker has accepted the points, and the feed may drop them."""

    @abstractmethod
    def close(self, outcome: Outcome) -> None: ...


def home(run: Run[Settings]) -> Path:
    """The add-on's part of the run folder."""
    return run.folder / "trackers"
