"""`toolkit recipe NAME`: show the plan, follow the run, and say what to do next."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from typing import TextIO, cast

from rich.console import Console

from toolkit.api.launching import command, launch, make_plan
from toolkit.cli.output import Forgiving, short_path, show_findings, show_rows, terminal
from toolkit.cli.plan_view import show_plan
from toolkit.cli.progress import Progress
from toolkit.cli.runs import best_rows, model_row
from toolkit.planning.plan import Plan, Request
from toolkit.plugins.installed import InstalledRecipe
from toolkit.plugins.registry import Registry
from toolkit.runs import slurm_job
from toolkit.runs.best import EARLY_STOP
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.events import Outcome
from toolkit.runs.folder import RunFolder
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.slurm.submission import submit
from toolkit.support import units
from toolkit.support.findings import UserError
from toolkit.support.redaction import redact, redact_texts

REFUSED = 2


class _Masked(Forgiving):
    """Masks secrets in all that the command prints, including what a plugin does."""

    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def run_recipe(
    registry: Registry, recipe: InstalledRecipe, request: Request, dry_run: bool, as_json: bool
) -> int:
    """Returns the exit code."""
    # JSON is masked before it is written, since a secret's digits may also occur in a number.
    sys.stdout = cast(TextIO, (Forgiving if as_json else _Masked)(sys.stdout))
    sys.stderr = cast(TextIO, _Masked(sys.stderr))
    plan = make_plan(registry, recipe, request, dry_run=dry_run)
    # With --json, standard output holds JSON alone and all else goes to standard error.
    console, run = terminal(stderr=as_json), plan.run
    if not as_json:
        show_plan(console, plan, with_command=dry_run and not plan.submits)
    starts = not (dry_run or plan.refused or plan.complete)
    job = submit(plan) if starts and plan.submits else None
    if as_json:
        print(json.dumps(plan.as_json(job), indent=2 if dry_run else None), flush=True)
    elif dry_run and plan.batch_script:
        print(f"\n{plan.batch_script}", end="")

    if plan.refused or run is None:
        if not as_json:
            refusal = f"\nNothing was {'submitted' if plan.submits else 'started'}."
            console.print(refusal + " A real run would be refused." * dry_run)
        return REFUSED
    if plan.complete:
        console.print(f"{short_path(run.folder)} is complete, so there is nothing to do.")
        console.print("Its data was not compared. To train on new data, use a new --output-dir.")
    elif job and not as_json:
        console.print()
        show_rows(console, _submitted(run, job))
    elif starts and not job:
        return _follow(console, plan, run, sys.stdout if as_json else None)
    return 0


def _follow(console: Console, plan: Plan, run: Run[Settings], json_out: TextIO | None) -> int:
    with (
        redirect_stdout(sys.stderr if json_out else sys.stdout),
        Progress(console, run, plan.findings, json_out) as progress,
    ):
        try:
            ending = launch(plan, progress)
        except UserError as error:
            show_findings(console, error.findings)
            return REFUSED
    console.print()
    show_findings(console, ending.errors)
    show_rows(console, _summary(plan, run, ending.outcome, progress))
    show_findings(console, filter(None, [plan.fallback]))
    return ending.exit_code


def _submitted(run: Run[Settings], job: str) -> list[tuple[str, str]]:
    folder = shlex.quote(short_path(run.folder))
    return [
        ("Submitted", f"Slurm job {job}"),
        ("Log", short_path(RunFolder(run.folder).logs / f"slurm-{job}.log")),
        ("Follow it", f"toolkit status {folder}"),
        ("End it", f"toolkit stop {folder}"),
    ]


def _summary(
    plan: Plan, run: Run[Settings], outcome: Outcome, shown: Progress
) -> list[tuple[str, str]]:
    why = f" ({outcome.reason})" if outcome.status == "stopped" else ""
    if outcome.reason == EARLY_STOP:
        waited = units.counted(run.options.early_stopping_patience, "evaluation")
        why = f" (stopped early, after {waited} with no new best)"
    held_out, total = shown.held_out, f" of {shown.steps:,}" if shown.steps else ""
    progress = f"at step {outcome.step:,}{total}{why}"
    if not (outcome.step or total):  # Another trainer, which has reported nothing.
        progress = f"with no steps reported{why}"
    rows, folder = [(outcome.status.capitalize(), progress)], RunFolder(run.folder)
    if len(held_out) > 1:
        rows.append(("Held-out loss", f"{held_out[0]:.4f} -> {held_out[-1]:.4f}"))
    rows += best_rows(run.folder)
    rows.append(("Run folder", short_path(run.folder)))
    if not run.settings.uses_loop:
        rows.append(("Logs", short_path(folder.logs)))
    if folder.report.exists():
        rows.append(("Report", short_path(folder.report)))
    if saved := list_checkpoints(run.folder):
        rows.append(("Checkpoint", short_path(saved[-1].path)))
    if outcome.status == "completed":
        if folder.final.exists():
            rows.append(model_row(run.folder))
        if plan.description.next_command:
            rows.append(("Try it", shlex.join(plan.description.next_command)))
    elif saved:
        rows.append(("Resume", shlex.join(["toolkit", *_resuming(plan, short_path(run.folder))])))
    return rows


def _resuming(plan: Plan, folder: str) -> list[str]:
    once = ("--resume-from-checkpoint", "--resume-with-changes", "--stop-at-step")
    words = command(plan, once, ["--output-dir", folder, "--resume-from-checkpoint", "latest"])
    return ["resume", folder] if slurm_job.own_job() or redact_texts(words) != words else words
