"""Finds the one error that ended a run, among all that it caused."""

import re
import signal
from pathlib import Path

from toolkit.findings import Finding
from toolkit.redaction import redact
from toolkit.runs.control import Control, WorkerState, rank_log


def casualties(workers: list[tuple[WorkerState, bool]], control: Control) -> list[WorkerState]:
    """Workers that failed, the likely cause first.

    When one dies, its peers fail on their next collective. So a worker that died without a word
    comes before any that reported an error, and an earlier error before a later one.
    """
    silent = [state for state, alive in workers if state.state == "running" and not alive]
    return silent + (control.failures() if workers else [])


def explain_worker(state: WorkerState, folder: Path, launcher_output: str) -> list[Finding]:
    log = rank_log(folder, state.rank)
    if state.errors:
        return [
            Finding("error", "worker", f"Rank {state.rank}: {message}", fix or f"See {log}")
            for message, fix in state.errors
        ]
    message, fix = f"Rank {state.rank} died without an error of its own.", f"See {log}"
    # By its process id: what torchrun calls the root cause is often a peer that failed in turn.
    if match := re.search(rf"exitcode *: (-?\d+).*\(pid: {state.pid}\)", launcher_output):
        status = int(match[1])
        if status == -signal.SIGKILL:
            message = f"Rank {state.rank} was killed (SIGKILL), often a sign of too little memory."
            fix = "If so, lower --micro-batch-size or train a smaller model."
        elif status < 0:
            message = f"Rank {state.rank} crashed: {signal.strsignal(-status)}."
    return [Finding("error", "worker", message, fix)]


def explain_launcher(status: int | None, log: Path, launcher_output: str) -> list[Finding]:
    # torchrun ends with a report on its children; a child's own words come before it.
    own_words = re.split(r"^.*failed \(exitcode: ", launcher_output, maxsplit=1, flags=re.M)[0]
    last_lines = own_words.strip().splitlines()[-5:]
    message = f"The launcher exited with status {status}, and no worker reported a finish."
    return [Finding("error", "launcher", redact("\n".join([message, *last_lines])), f"See {log}")]
