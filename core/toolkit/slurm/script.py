"""The batch script: one driver on each node, a save before the end, and a requeue after it."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit.runs.run import Run
from toolkit.runs.slurm_job import MASTER_VARIABLE
from toolkit.settings.common import Settings

_CORES_PER_ACCELERATOR = 4

_BODY = """\
run={folder}{redirection}
cd {working_directory} || exit
{master}=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export {master}

# SIGTERM makes the drivers save and exit with 143. Slurm sends it before the time limit and on
# preemption. A signal to this script is passed on.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"' USR1 TERM
srun --export=ALL --wait=0 --kill-on-bad-exit=0 \\
    ${{SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}} \\
    {command} &
drivers=$!
while kill -0 "$drivers" 2>/dev/null; do wait "$drivers"; done
wait "$drivers"
status=$?

# A job that was cancelled is no longer running.
if [ "$status" = 143 ] && [[ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" =~ RUNNING|SIGNALING ]]; then
    reached="$SLURM_JOB_ID $(ls -v "$run/checkpoints" 2>/dev/null | tail -n 1)"
    if [ "$reached" = "$(cat "$run/.control/slurm-requeued" 2>/dev/null)" ]; then
        echo "No checkpoint since the last requeue, so the job ends. Raise --slurm-time."
    else
        echo "$reached" >"$run/.control/slurm-requeued"
        trap '' TERM
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
"""


def batch_script(run: Run[Settings], words: Sequence[str]) -> str:
    """`words` follow `toolkit`. The script is submitted from the run folder."""
    settings, job = run.settings, run.options
    workers, on_cpu = settings.nproc, settings.device == "cpu"
    is_pattern = bool(set(str(run.folder)) & set("%\\"))  # Slurm would not find the log's folder.
    options = {
        "job-name": run.recipe,
        "partition": job.slurm_partition,
        "account": job.slurm_account,
        "time": job.slurm_time,
        "nodes": settings.nnodes,
        "ntasks-per-node": 1,
        "cpus-per-task": workers if on_cpu else workers * _CORES_PER_ACCELERATOR,
        "gres": None if on_cpu else f"{settings.device.replace('cuda', 'gpu')}:{workers}",
        "signal": f"TERM@{job.slurm_save_seconds}",
        "requeue": "",
        "output": "/dev/null" if is_pattern else "logs/slurm-%j.log",
        "open-mode": "append",
    }
    chosen = dict(option.removeprefix("--").partition("=")[::2] for option in job.slurm_option)
    # sbatch refuses two ways of asking for the same devices or cores.
    if any(name.startswith("gpus") for name in chosen):
        options["gres"] = None
    if "cpus-per-gpu" in chosen or "cpu" in chosen.get("tres-per-task", ""):
        options["cpus-per-task"] = None
    options |= chosen
    lines = [_directive(name, str(value)) for name, value in options.items() if value is not None]
    body = _BODY.format(
        folder=_quote(str(run.folder)),
        redirection='\nexec >>"$run/logs/slurm-$SLURM_JOB_ID.log" 2>&1' * is_pattern,
        working_directory=_quote(str(Path.cwd())),
        master=MASTER_VARIABLE,
        command=" ".join(map(_quote, [sys.executable, "-P", "-m", "toolkit", *words])),
    )
    return "\n".join(["#!/bin/bash", *lines, "", body])


def _directive(name: str, value: str) -> str:
    """sbatch parses directives itself: it honours quotes, but expands nothing."""
    if value != shlex.quote(value):
        value = f'"{value}"'
    return f"#SBATCH --{name}" + ("" if value == '""' else f"={value}")


def _quote(word: str) -> str:
    """On one line: sbatch refuses a script with a carriage return before a line break."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (c.isprintable() and c not in "\\'" for c in word)
    parts = (
        c if keep else "".join(f"\\x{byte:02x}" for byte in c.encode(errors="surrogateescape"))
        for c, keep in zip(word, plain, strict=True)
    )
    return f"$'{''.join(parts)}'"
