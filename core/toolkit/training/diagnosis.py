"""Turns a worker's exception into what the user can do about it."""

import errno
import os
import re
from pathlib import Path

from toolkit.runs.control import Control, disk_full
from toolkit.settings.common import Settings
from toolkit.settings.roles import MEMORY_SAVERS, Role, with_role
from toolkit.settings.spellings import flag
from toolkit.support.findings import Finding, UserError, summarize

# Out-of-memory errors of Python, torch (GPU and CPU) and MindSpore, which share no type.
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can(no|')t allocate memory|std::bad_alloc|_ALLOC_FAILED"
    r"|memory (is ?n[o']t|not) enough",
    re.IGNORECASE,
)


def diagnose(error: BaseException, folder: Path, settings: Settings | None) -> list[Finding]:
    if isinstance(error, UserError):
        return error.findings
    if means_disk_full(error, folder):
        return [disk_full(folder)]
    summary = summarize(error)
    if settings and settings.uses_loop and _OUT_OF_MEMORY.search(summary):
        message = f"Out of memory. {summary.splitlines()[0]}"
        return [Finding("error", "out-of-memory", message, _less_memory(settings))]
    return [Finding("error", "worker", summary)]


def means_disk_full(error: BaseException, folder: Path) -> bool:
    """Whether a full disk caused `error`, which libraries may wrap. If so, tell other workers."""
    said = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
    control = Control(folder, 0)
    if full := said or (control.met_full_disk() and not isinstance(error, UserError)):
        control.note_full_disk()
    return full


def _less_memory(settings: Settings) -> str:
    """The next way to save memory, preferring those that do not change the results."""
    if (micro := settings.micro_batch_size) > 1:
        smaller = max(size for size in range(1, micro) if micro % size == 0)
        return (
            f"Lower --micro-batch-size from {micro} to {smaller}, "
            f"and keep --global-batch-size {settings.global_batch_size}."
        )
    for name in reversed(with_role(type(settings), *MEMORY_SAVERS)):
        if getattr(settings, name, None) is False:
            return f"--micro-batch-size is 1 already. Pass {flag(name)}."
    lengths = with_role(type(settings), Role.SEQUENCE_LENGTH)
    shorter = [f"Lower {flag(name)}, or use" for name in lengths]
    return f"--micro-batch-size is 1 already. {(shorter or ['Use'])[0]} more or larger devices."
