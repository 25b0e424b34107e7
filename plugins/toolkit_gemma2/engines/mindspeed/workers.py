"""MindSpeed's worker processes on this node."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

MARK = "TOOLKIT_MINDSPEED_RUN"


def mark(folder: Path, node_rank: int) -> str:
    return f"{node_rank}:{folder.resolve()}"


def find(marked: str) -> list[psutil.Process]:
    """msrun makes each a session's leader, unlike its scheduler, its `tail`s and data loaders."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == process.pid:
                env = process.environ()
                if env.get(MARK) == marked and env.get("MS_ROLE") == "MS_WORKER":
                    found.append(process)
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def ask_to_save(workers: Iterable[psutil.Process]) -> None:
    """Never msrun itself: SIGINT makes it kill them, and SIGTERM makes it abandon them."""
    for worker in workers:
        with suppress(psutil.Error):
            worker.terminate()
