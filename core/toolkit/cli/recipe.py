"""`toolkit recipe NAME`: plan, launch, follow, and say what to do next."""

import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import TextIO, cast

from toolkit.cli.output import Forgiving, short_path, show_findings, show_rows, terminal
from toolkit.findings import UserError, has_errors
from toolkit.launch import slurm
from toolkit.launch.ending import Ending
from toolkit.preflight.defaults import DEFAULT, reserve_folder
from toolkit.preflight.fitting import as_flags
from toolkit.preflight.foresight import Foresight, foresee
from toolkit.preflight.machine import detect_machine
from toolkit.preflight.plan import Plan, Request
from toolkit.registry import InstalledRecipe, Registry
from toolkit.report import REPORT_FILE
from toolkit.runs.checkpoints import FINAL, list_checkpoints
from toolkit.runs.run import Run
from toolkit.settings.common import Settings, core_view
from toolkit.settings.spellings import flag

REFUSED = 2


@dataclass(frozen=True)
class Invocation:
    """The command line, with each flag and its value as one word."""

    words: tuple[str, ...]
    extra_args: tuple[str, ...]
    foresight: Foresight = field(default_factory=Foresight)


def run_recipe(
    registry: Registry,
    recipe: InstalledRecipe,
    request: Request,
    typed: Invocation,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Returns the exit code."""
    from toolkit.cli.plan_view import show_plan
    from toolkit.cli.progress import Progress
    from toolkit.cli.submit import leave_to_the_job, submit
    from toolkit.launch.driver import drive

    sys.stdout, sys.stderr = (cast(TextIO, Forgiving(s)) for s in (sys.stdout, sys.stderr))
    machine = detect_machine()
    request = replace(request, flags=(*request.flags, *slurm.job_values(request.flags)))
    while True:
        plan = foresee(registry, recipe, request, machine, typed.foresight)
        submits = plan.run and core_view(plan.run.settings).slurm and not slurm.own_job()
        if submits:
            leave_to_the_job(plan)
        if dry_run or not _lost_its_folder(plan):
            break
    if submits:
        planning = ("--hardware", "--rehearse") if typed.foresight.only_plans else ()
        words = _command(plan, typed, ("--output-dir", "--dry-run", "--json", *planning))
        return submit(plan, words, typed.extra_args, dry_run, as_json)
    # With --json, standard output holds JSON alone and all else goes to standard error.
    console, machine_output = terminal(stderr=as_json), sys.stdout if as_json else None
    if as_json:
        print(json.dumps(plan.as_json(), indent=2 if dry_run else None), flush=True)
    else:
        show_plan(console, plan, dry_run)
    if plan.refused or plan.run is None:
        if not as_json:
            console.print("\nNothing was started." + (" A real run would be refused." * dry_run))
        return REFUSED
    if dry_run:
        return 0

    run = plan.run
    with (
        redirect_stdout(sys.stderr if as_json else sys.stdout),
        Progress(console, run, plan.findings, machine_output) as progress,
    ):
        try:
            ending = drive(run, recipe.plugins[0].name, machine, plan.hooks, progress)
        except UserError as error:
            show_findings(console, error.findings)
            return REFUSED
    console.print()
    show_findings(console, ending.errors)
    show_rows(console, _summary(plan, run, ending, typed, progress.held_out))
    show_findings(console, (found for found in plan.findings if found.code == "local-profile"))
    return ending.exit_code


def _lost_its_folder(plan: Plan) -> bool:
    """Reserves the plan's new numbered folder, unless a run that began with this one has it."""
    if plan.run is None or plan.sources.get("output_dir") != DEFAULT:
        return False
    if has_errors(finding for finding in plan.findings if finding.code != "folder-in-use"):
        return False  # A refused run makes no folder.
    return not reserve_folder(plan.run)


def _summary(
    plan: Plan, run: Run[Settings], ending: Ending, typed: Invocation, held_out: list[float]
) -> list[tuple[str, str]]:
    outcome = ending.outcome
    why = f" ({outcome.reason})" if outcome.status == "stopped" else ""
    progress = f"at step {outcome.step:,} of {run.settings.max_steps:,}{why}"
    rows = [(outcome.status.capitalize(), progress)]
    if len(held_out) > 1:
        rows.append(("Held-out loss", f"{held_out[0]:.4f} -> {held_out[-1]:.4f}"))
    rows.append(("Run folder", short_path(run.folder)))
    if (run.folder / REPORT_FILE).exists():
        rows.append(("Report", short_path(run.folder / REPORT_FILE)))
    if saved := list_checkpoints(run.folder):
        rows.append(("Checkpoint", short_path(saved[-1].path)))
    if outcome.status == "completed":
        if (run.folder / FINAL).exists():
            rows.append(("Model", short_path(run.folder / FINAL)))
        if plan.description.next_command:
            rows.append(("Try it", shlex.join(plan.description.next_command)))
    elif saved:
        rows.append(("Resume", _resume_command(plan, run, typed)))
    return rows


def _resume_command(plan: Plan, run: Run[Settings], typed: Invocation) -> str:
    if slurm.own_job():
        return shlex.join(["toolkit", "resume", short_path(run.folder)])
    once = ("--output-dir", "--resume-from-checkpoint", "--resume-with-changes", "--stop-at-step")
    words = ["toolkit", *_command(plan, typed, once)]
    words += ["--output-dir", short_path(run.folder), "--resume-from-checkpoint", "latest"]
    return shlex.join([*words, "--", *typed.extra_args] if typed.extra_args else words)


def _command(plan: Plan, typed: Invocation, without: tuple[str, ...]) -> list[str]:
    """The words after `toolkit` that ask for this plan again, from another shell."""
    words = ["recipe", plan.recipe.name]
    words += ["--profile", plan.profile] if plan.profile else []
    # The next shell may not have the variables that this one had.
    from_variables = [
        f"{flag(name)}={os.environ[source[1:]]}"
        for name, source in plan.sources.items()
        if source.startswith("$")
    ]
    for word in (*from_variables, *typed.words, *as_flags(plan.fitted)):
        name, equals, value = word.partition("=")
        if name not in (*without, "--profile"):
            words += [name, value] if equals and not value.startswith("-") else [word]
    return words
