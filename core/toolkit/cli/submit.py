"""`toolkit recipe NAME --slurm`: plan here, and train in an allocation."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace

from toolkit.cli.output import short_path, show_rows, terminal
from toolkit.cli.plan_view import show_plan
from toolkit.findings import Finding
from toolkit.launch import slurm
from toolkit.launch.slurm_script import batch_script
from toolkit.preflight.plan import Plan, by_severity
from toolkit.redaction import redact
from toolkit.runs import index

# Findings about the machine that made the plan, which will not be the one that trains.
_ABOUT_THIS_MACHINE = ("devices", "memory", "bf16", "compile", "port", "try-local")
_DETECTED = "found on this machine"  # The source of a device that was `auto`.


def leave_to_the_job(plan: Plan) -> None:
    """A login node has no accelerators, and other memory. `--hardware` names what the job has."""
    about_here = ("port",) if plan.hardware else _ABOUT_THIS_MACHINE
    plan.findings = [
        finding
        for finding in plan.findings
        if finding.code not in about_here
        and (finding.code, finding.severity) != ("nodes", "warning")  # Slurm gives the address.
    ]
    if not plan.hardware:
        message = "Devices and memory are checked when the job starts."
        fix = "To check them now, plan for its nodes: --hardware 8xH100."
        plan.findings.append(Finding("info", "slurm", message, fix))
    if plan.run and plan.run.settings.device == "cpu" and plan.sources.get("device") == _DETECTED:
        message = "--device is auto and this machine has no GPU, so the job asks for none."
        plan.findings.append(Finding("warning", "slurm", message, "Pass --device cuda, or cpu."))
    plan.findings = by_severity(plan.findings)


def submit(
    plan: Plan, words: list[str], extra_args: Sequence[str], dry_run: bool, as_json: bool
) -> int:
    """`words` follow `toolkit`, and name no run folder. Returns the exit code."""
    run, console = plan.run, terminal(stderr=as_json)
    assert run
    if not slurm.is_installed():
        missing = Finding("error", "slurm", "There is no sbatch here.", "Submit from a login node.")
        plan.findings.insert(0, replace(missing, severity="warning") if dry_run else missing)
    words = [*words, "--output-dir", str(run.folder), *(["--", *extra_args] if extra_args else [])]
    unusable = any(f.code == "slurm" and f.severity == "error" for f in plan.findings)
    script = None if unusable else batch_script(run, words)
    if script and redact(script) != script:
        message = "The command holds the value of a secret variable, and would be stored."
        fix = "Leave it in the environment, which the job inherits."
        plan.findings.insert(0, Finding("error", "secret", message, fix))
        script = None

    if not as_json:
        show_plan(console, plan, with_command=False)
    job = None
    if script and not (dry_run or plan.refused):
        job = slurm.submit_script(run.folder, script)
        index.remember(run.folder)
    if as_json:
        result = {**plan.as_json(), "slurm": {"script": script, "job": job}}
        print(json.dumps(result, indent=2 if dry_run else None))
    elif job:
        folder = shlex.quote(short_path(run.folder))
        rows = [
            ("Submitted", f"Slurm job {job}"),
            ("Log", short_path(run.folder / "logs" / f"slurm-{job}.log")),
            ("Follow it", f"toolkit status {folder}"),
            ("End it", f"toolkit stop {folder}"),
        ]
        console.print()
        show_rows(console, rows)
    else:
        if dry_run and script:
            print(f"\n{script}", end="")
        if plan.refused:
            console.print("\nNothing was submitted." + (" A real run would be refused." * dry_run))
    return 2 if plan.refused else 0
