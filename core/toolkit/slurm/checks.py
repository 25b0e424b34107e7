"""Checks of the `--slurm-*` settings."""

import os
import re
from collections.abc import Iterator
from typing import Any

from toolkit.runs.run import Run
from toolkit.runs.slurm_job import live_job
from toolkit.settings.common import Settings
from toolkit.settings.spellings import flag
from toolkit.support.findings import Finding

_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,6})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)
_OPTION = re.compile(r"(--)?[a-z][a-z-]+(=.*)?", re.DOTALL)
_ENDLESS = ("infinite", "unlimited")
# The script depends on its own values for these.
_OURS = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "signal", "wrap", "array", "chdir")


def derive_job(run: Run[Settings]) -> dict[str, tuple[Any, str]]:
    job = run.options
    if (limit := time_limit_seconds(job.slurm_time)) and limit // 4 < job.slurm_save_seconds:
        return {"slurm_save_seconds": (limit // 4, "a quarter of --slurm-time")}
    return {}


def check_queue(run: Run[Settings]) -> Iterator[Finding]:
    if (job := live_job(run.folder)) and job.id != os.environ.get("SLURM_JOB_ID"):
        message = f"Slurm job {job.id} ({job.state.lower()}) is to use {run.folder}."
        fix = "Wait for it, end it with `toolkit stop`, or choose another --output-dir."
        yield Finding("error", "folder-in-use", message, fix)


def check_job(run: Run[Settings]) -> Iterator[Finding]:
    settings = run.options
    if not settings.slurm:
        placing = ("slurm_partition", "slurm_time", "slurm_account")
        stray = [name for name in placing if name in run.given and getattr(settings, name)]
        if stray and "slurm" not in run.given:
            message = f"{flag(stray[0])} is for a Slurm job, and this run would start right here."
            yield Finding("error", "slurm", message, "Add --slurm, or --no-slurm if you mean that.")
        return
    limit = time_limit_seconds(settings.slurm_time)
    if settings.slurm_time and limit is None and settings.slurm_time.lower() not in _ENDLESS:
        message = f"--slurm-time {settings.slurm_time!r} is no time limit."
        yield Finding("error", "slurm", message, "Write minutes, 4:00:00, or 2-00 for two days.")
    # Slurm may send the signal up to a minute early.
    if limit and limit <= settings.slurm_save_seconds + 60:
        message = f"--slurm-time {settings.slurm_time} leaves no time to train before the save."
        yield Finding("error", "slurm", message, "Raise it, or lower --slurm-save-seconds.")
    for name in ("slurm_partition", "slurm_account", "slurm_option"):
        value = getattr(settings, name) or ()
        for text in [value] if isinstance(value, str) else value:
            if problem := _unusable(text, is_option=name == "slurm_option"):
                message = f"{flag(name)} {text!r} {problem}."
                yield Finding("error", "slurm", message, "Correct it, or leave it out.")


def _unusable(text: str, is_option: bool) -> str | None:
    if not text.isprintable() or set(text) & set('"\\'):
        return "holds a character that an #SBATCH line cannot"
    if is_option and not _OPTION.fullmatch(text):
        return "is not one of sbatch's long options, such as qos=high"
    if is_option and text.endswith("="):
        return "has no value"
    if is_option and text.removeprefix("--").partition("=")[0] in _OURS:
        return "is the toolkit's to set"
    return None


def time_limit_seconds(text: str | None) -> int | None:
    """sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. It rounds up to whole minutes."""
    if not (match := _TIME.fullmatch(text or "")):
        return None
    days, *parts = match.groups()
    numbers = [int(part or 0) for part in parts]
    hours, minutes, seconds = numbers if days or parts[2] else (0, *numbers[:2])
    return ((int(days or 0) * 24 + hours) * 60 + minutes + -(-seconds // 60)) * 60
