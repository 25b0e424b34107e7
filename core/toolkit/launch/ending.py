"""What a launch shows as it goes, and what it leaves its caller."""

from dataclasses import dataclass, field
from typing import Protocol

from toolkit.findings import Finding
from toolkit.launch import failures
from toolkit.runs.control import Stop
from toolkit.runs.events import Event, Outcome


class Display(Protocol):
    def event(self, event: Event) -> None: ...
    def finding(self, finding: Finding) -> None: ...
    def say(self, text: str) -> None: ...


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    exit_code: int
    errors: list[Finding] = field(default_factory=list)
    crashed: bool = False
    """Nobody asked for the end, and another attempt may not meet its cause."""


def judge(outcome: Outcome, errors: list[Finding], stops: list[Stop]) -> Ending:
    """`errors` are why it failed or what its task objected to. `stops` reached this driver."""
    if outcome.status == "failed":
        if stops and any(error.code == failures.KILLED for error in errors):
            return Ending(outcome, stops[0].exit_code, errors)
        return Ending(outcome, 1, errors, not stops and errors[0].code in failures.CRASHES)
    if outcome.status == "stopped":
        if errors:
            return Ending(outcome, 1, errors)
        # By our own signal, or else by one that reached a worker or another node.
        if causes := [*stops, *(stop for stop in Stop if stop.reason == outcome.reason)]:
            return Ending(outcome, causes[0].exit_code, crashed=causes[0] is Stop.LAUNCHER_DIED)
    return Ending(outcome, 0)
