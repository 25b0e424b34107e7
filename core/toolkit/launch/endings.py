"""How a launch ended: the one error that caused the rest, and the exit code."""

import re
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from toolkit.runs.control import Control, Stop, WorkerState, disk_full, rank_log
from toolkit.runs.events import Event, Outcome
from toolkit.support.findings import Finding
from toolkit.support.redaction import redact

# Codes of the errors that a restart may fix.
CRASHES = ("worker", "launcher", "hang", "node-lost")
KILLED = "killed"
NOT_BEGUN = "not-begun"  # Not an error: a stop before the first step. The message is the reason.
# How torchrun and msrun report a worker's exit code.
_EXIT_REPORTS = (
    r"exitcode *: (-?\d+).*\(pid: {pid}\)",
    r"Worker process {pid} exit with exception\. Error code: (-?\d+)",
)


def casualties(workers: list[tuple[WorkerState, bool]], control: Control) -> list[WorkerState]:
    """Workers that failed, the likely cause first.

    When one dies, its peers fail on their next collective. So a worker that died with no report
    comes before any that reported an error, and an earlier error before a later one.
    """
    silent = [state for state, alive in workers if state.state == "running" and not alive]
    if len(silent) > 1:  # msrun names the worker that died, and then kills the rest.
        logs = control.folder.glob("logs/launcher-*.log")
        said = "".join(log.read_text(errors="replace") for log in logs)
        silent.sort(key=lambda state: exit_status(state, said) is None)
    return silent + (control.failures() if workers else [])


def explain_worker(state: WorkerState, folder: Path, status: int | None) -> list[Finding]:
    log = rank_log(folder, state.rank)
    if state.errors:
        # A worker whose trainer starts the ranks itself names the one that failed.
        rank = "" if re.match(r"Rank \d+: ", state.errors[0][0]) else f"Rank {state.rank}: "
        return [
            Finding("error", state.code, rank + message, fix or f"See {log}")
            for message, fix in state.errors
        ]
    if Control(folder, 0).met_full_disk():
        return [disk_full(folder)]
    message, fix = f"Rank {state.rank} died without an error of its own.", f"See {log}"
    if status == -signal.SIGKILL:
        message = f"Rank {state.rank} was killed (SIGKILL), often a sign of too little memory."
        fix = "If so, lower --micro-batch-size or train a smaller model."
    elif status and status < 0:
        message = f"Rank {state.rank} crashed: {signal.strsignal(-status)}."
    return [Finding("error", "worker", message, fix)]


def explain_launcher(status: int | None, log: Path, launcher_output: str) -> list[Finding]:
    if Control(folder := log.parent.parent, 0).met_full_disk():
        return [disk_full(folder)]
    # torchrun ends with a summary of its children; their own output comes before it.
    own_words = re.split(r"^.*failed \(exitcode: ", launcher_output, maxsplit=1, flags=re.M)[0]
    last_lines = own_words.strip().splitlines()[-5:]
    message = f"The launcher exited with status {status}, and no worker reported a finish."
    return [Finding("error", "launcher", redact("\n".join([message, *last_lines])), f"See {log}")]


def exit_status(state: WorkerState, launcher_output: str) -> int | None:
    """Match by pid: torchrun's "root cause" is often a peer that failed as a consequence."""
    matches = (re.search(report.format(pid=state.pid), launcher_output) for report in _EXIT_REPORTS)
    return next((int(match[1]) for match in matches if match), None)


class Display(Protocol):
    def event(self, event: Event) -> None: ...
    def finding(self, finding: Finding) -> None: ...
    def say(self, text: str) -> None: ...
    def launched(self) -> None: ...


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    exit_code: int
    errors: list[Finding] = field(default_factory=list)
    crashed: bool = False
    """The end was not requested, and a restart may succeed."""


def judge(outcome: Outcome, errors: list[Finding], stops: list[Stop]) -> Ending:
    """`errors`: the failure's causes, or the task's errors. `stops`: requests to this driver."""
    if outcome.status == "failed":
        if stops and any(error.code == KILLED for error in errors):
            return Ending(outcome, stops[0].exit_code, errors)
        return Ending(outcome, 1, errors, not stops and errors[0].code in CRASHES)
    if outcome.status == "stopped":
        if errors:
            return Ending(outcome, 1, errors)
        # A stop request to this driver, or else one that reached a worker or another node.
        if causes := [*stops, *(stop for stop in Stop if stop.reason == outcome.reason)]:
            return Ending(outcome, causes[0].exit_code, crashed=causes[0] is Stop.LAUNCHER_DIED)
    return Ending(outcome, 0)
