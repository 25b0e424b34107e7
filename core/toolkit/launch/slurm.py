"""A run as a Slurm job: its checks, what the driver takes from the allocation, and the queue."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit import files
from toolkit.files import user_path
from toolkit.findings import Finding, UserError
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.run import Run
from toolkit.settings.common import SLURM_SETTINGS, Settings, core_view
from toolkit.settings.resolve import Value
from toolkit.settings.spellings import flag

SCRIPT = "slurm.sh"
MASTER_VARIABLE = "TOOLKIT_SLURM_MASTER"  # Only our script sets it.
ENDING = "COMPLETING"  # It may be on its way back to the queue.
_LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "REQUEUED", ENDING)
_JOB_FILE = Path(".control", "slurm.json")
_BEGUN_FILE = Path(".control", "slurm-begun")
_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,6})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)
_OPTION = re.compile(r"(--)?[a-z][a-z-]+(=.*)?", re.DOTALL)
_ENDLESS = ("infinite", "unlimited")
# The script depends on its own values for these.
_OURS = ("nodes", "ntasks", "ntasks-per-node", "signal", "wrap", "array", "chdir")


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str | None


def own_job() -> str | None:
    """The id of the job, if this process is a driver that our script has started."""
    return os.environ.get("SLURM_JOB_ID") if MASTER_VARIABLE in os.environ else None


def job_values(flags: Iterable[Value]) -> Iterator[Value]:
    """What only the allocation knows: which node this is, and whether the job has run before."""
    if (job := own_job()) is None:
        return
    given = {value.key: value.value for value in flags}
    values: dict[str, object] = {}
    if int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1:
        values["node_rank"] = os.environ.get("SLURM_NODEID", 0)
        values["master_addr"] = os.environ[MASTER_VARIABLE]
        values["master_port"] = given.get("master_port", 20000 + int(job) % 10000)
    begun = user_path(given.get("output_dir", "")) / _BEGUN_FILE
    if begun.exists() and begun.read_text() == job and list_checkpoints(begun.parent.parent):
        values["resume_from_checkpoint"] = "latest"
    yield from (Value(name, value, "Slurm", given=False) for name, value in values.items())


def note_begun(folder: Path) -> None:
    """From now on, this job goes on from `latest`, whatever it was first told to start from."""
    if job := own_job():
        files.write_text(folder / _BEGUN_FILE, job)


def check_job(run: Run[Settings]) -> Iterator[Finding]:
    settings = core_view(run.settings)
    if (job := live_job(run.folder)) and job.id != os.environ.get("SLURM_JOB_ID"):
        message = f"Slurm job {job.id} ({job.state.lower()}) is to use {run.folder}."
        fix = "Wait for it, end it with `toolkit stop`, or choose another --output-dir."
        yield Finding("error", "folder-in-use", message, fix)
    if not settings.slurm:
        stray = [n for n in SLURM_SETTINGS[1:4] if n in run.given and getattr(settings, n)]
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


def submit_script(folder: Path, script: str) -> str:
    """Returns the job's id."""
    for name in ("logs", _JOB_FILE.parent):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / SCRIPT).write_bytes(os.fsencode(script))
    job = _ask("sbatch", "--parsable", SCRIPT, cwd=folder).split()[-1].partition(";")[0]
    files.write_json(folder / _JOB_FILE, {"format_version": 1, "job": job})
    return job


def live_job(folder: Path) -> Job | None:
    """The job that was last submitted for `folder`, if it is queued or running."""
    try:
        job = str(json.loads((folder / _JOB_FILE).read_bytes())["job"])
        fields = _ask("squeue", "--noheader", f"--jobs={job}", "--format=%T|%r|%Z", timeout=20)
        state, reason, place = fields.removesuffix("\n").split("|", 2)
        # A copy of the folder, or one on another cluster, has no claim to the job of that number.
        ours = folder.samefile(place)
    except (OSError, ValueError, KeyError, TypeError, UserError):
        return None
    return (
        Job(job, state, None if reason == "None" else reason) if ours and state in _LIVE else None
    )


def cancel(job: Job) -> None:
    _ask("scancel", job.id)


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def _ask(*argv: str, cwd: Path | None = None, timeout: float | None = None) -> str:
    try:
        done = subprocess.run(argv, cwd=cwd, capture_output=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{argv[0]} failed: {error}", "Check Slurm.", code="slurm") from None
    if done.returncode:
        message = f"Slurm refused:\n{done.stderr.decode(errors='replace').strip()}"
        raise UserError(message, "`sinfo` lists the partitions and their limits.", code="slurm")
    return os.fsdecode(done.stdout)
