"""A run folder's Slurm job: submission, state, and the settings that its allocation implies."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.runs.checkpoints import list_checkpoints
from toolkit.settings.resolve import Value
from toolkit.support import files
from toolkit.support.files import local_path
from toolkit.support.findings import UserError

SCRIPT = "slurm.sh"
MASTER_VARIABLE = "TOOLKIT_SLURM_MASTER"  # Only our script sets it.
ENDING = "COMPLETING"  # The job may be about to requeue.
# Every other state is live. Slurm's releases keep adding such states, as they did EXPEDITING.
_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"),
    *("DEADLINE", "OUT_OF_MEMORY", "REVOKED"),
)
_SAME_STATE = {"SIGNALING": "RUNNING", "RESIZING": "RUNNING", "STAGE_OUT": ENDING}
# Variables that would hide the job from squeue and scancel, make sbatch wait or submit an array,
# or ask for devices and cores a second time.
IGNORED_VARIABLES = re.compile(
    r"(SQUEUE|SCANCEL)_.*|SBATCH_(WAIT|ARRAY_INX|GRES|GPUS(_PER_.*)?)|SLURM_CPUS_PER_(TASK|GPU)"
)
_JOB_FILE = Path(".control", "slurm.json")
_BEGUN_FILE = Path(".control", "slurm-begun")


@dataclass(frozen=True)
class SlurmJob:
    id: str
    state: str
    reason: str | None
    cluster: str | None = None  # If it was submitted to another cluster.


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
    begun = local_path(given.get("output_dir", "")) / _BEGUN_FILE
    if begun.exists() and begun.read_text() == job and list_checkpoints(begun.parent.parent):
        values["resume_from_checkpoint"] = "latest"
    yield from (Value(name, value, "Slurm", given=False) for name, value in values.items())


def note_begun(folder: Path) -> None:
    """Record that this job has launched, so that after a requeue it resumes from `latest`."""
    if job := own_job():
        files.write_text(folder / _BEGUN_FILE, job)


def submit_script(folder: Path, script: str) -> str:
    """Returns the job's id."""
    for name in ("logs", _JOB_FILE.parent):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / SCRIPT).write_bytes(os.fsencode(script))
    # SBATCH_* variables outrank the script's lines, and the command line outranks both.
    options = map(shlex.split, re.findall(r"^#SBATCH (.*)", script, re.MULTILINE))
    answer = _ask("sbatch", *(word for (word,) in options), "--parsable", SCRIPT, cwd=folder)
    job, _, cluster = answer.split()[-1].partition(";")
    files.write_versioned(folder / _JOB_FILE, 1, {"job": job, "cluster": cluster or None})
    return job


def live_job(folder: Path) -> SlurmJob | None:
    """The job that was last submitted for `folder`, if it is queued or running."""
    try:
        stored = json.loads((folder / _JOB_FILE).read_bytes())
        job, cluster = str(stored["job"]), stored.get("cluster")
        query = ["--noheader", f"--jobs={job}", "--format=%T|%r|%Z", *_on(cluster)]
        fields = re.sub(r"^CLUSTER: .*\n", "", _ask("squeue", *query, timeout=20))
        state, reason, place = fields.removesuffix("\n").split("|", 2)
        # Ignore the job id in a copy of the folder, or in one moved to another cluster.
        ours = folder.samefile(place)
    except (OSError, ValueError, KeyError, TypeError, UserError):
        return None
    if not ours or state in _ENDED:
        return None
    return SlurmJob(
        job, _SAME_STATE.get(state, state), None if reason == "None" else reason, cluster
    )


def cancel(job: SlurmJob) -> None:
    _ask("scancel", *_on(job.cluster), job.id)


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _ask(*argv: str, cwd: Path | None = None, timeout: float | None = None) -> str:
    env = {
        name: value for name, value in os.environ.items() if not IGNORED_VARIABLES.fullmatch(name)
    }
    try:
        done = subprocess.run(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{argv[0]} failed: {error}", "Check Slurm.", code="slurm") from None
    if done.returncode:
        message = f"Slurm refused:\n{done.stderr.decode(errors='replace').strip()}"
        raise UserError(message, "`sinfo` lists the partitions and their limits.", code="slurm")
    return os.fsdecode(done.stdout)
