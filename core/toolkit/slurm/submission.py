"""`--slurm`: plan here, and train in an allocation."""

import os

from toolkit.planning.capacity import DOES_NOT_FIT
from toolkit.planning.plan import DETECTED, Plan
from toolkit.runs import index, slurm_job
from toolkit.slurm.checks import check_job
from toolkit.slurm.script import batch_script
from toolkit.support.findings import Finding, has_errors
from toolkit.support.redaction import redact, redact_texts


def adapt(plan: Plan, words: list[str], dry_run: bool) -> None:
    """Turn `plan` into a Slurm job's plan, whose batch script runs `toolkit` with `words`."""
    assert plan.run
    # A login node has other devices and other ports. It does share the job's file system.
    plan.drop_findings("host", *(() if plan.hardware else DOES_NOT_FIT))
    if not plan.hardware:
        message = "Devices and memory are checked when the job starts."
        fix = "To check them now, plan for its nodes: --hardware 8xH100."
        plan.findings.append(Finding("info", "slurm", message, fix))
    if plan.run.settings.device == "cpu" and plan.sources.get("device") == DETECTED:
        message = "--device is auto and this machine has no GPU, so the job asks for none."
        plan.findings.append(Finding("warning", "slurm", message, "Pass --device cuda, or cpu."))
    for name in sorted(n for n in os.environ if n.startswith(("SBATCH_GRES", "SBATCH_GPUS"))):
        if slurm_job.IGNORED_VARIABLES.fullmatch(name):
            message = f"{name} is ignored, since the job's script asks for its own devices."
            fix = "To choose their type, pass --slurm-option gres=gpu:TYPE:COUNT."
            plan.findings.append(Finding("warning", "slurm", message, fix))
    if not slurm_job.is_installed():
        missing = "slurm", "There is no sbatch here.", "Submit from a login node."
        plan.findings.append(Finding("warning" if dry_run else "error", *missing))
    if has_errors(check_job(plan.run)):
        return
    script = batch_script(plan.run, words)
    if redact(script) == script and redact_texts(words) == words:  # Quoting can split a secret.
        plan.batch_script = script
    else:
        message = "The command holds the value of a secret variable, and would be stored."
        fix = "Leave it in the environment, which the job inherits."
        plan.findings.append(Finding("error", "secret", message, fix))


def submit(plan: Plan) -> str:
    """Returns the job's id."""
    assert plan.run
    assert plan.batch_script
    job = slurm_job.submit_script(plan.run.folder, plan.batch_script)
    index.remember(plan.run.folder)
    return job
