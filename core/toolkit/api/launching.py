"""Builds a plan from a request, and launches it on this machine."""

import os
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from toolkit.machine.detection import Machine, detect_machine
from toolkit.planning.capacity import DOES_NOT_FIT
from toolkit.planning.defaults import DEFAULT, reserve_folder
from toolkit.planning.options import plan_as_asked
from toolkit.planning.plan import LOCAL, Plan, Request, by_severity
from toolkit.plugins.installed import InstalledRecipe
from toolkit.plugins.registry import Registry
from toolkit.runs import slurm_job
from toolkit.settings.spellings import as_flags, flag
from toolkit.slurm import submission
from toolkit.support.findings import Finding, has_errors

if TYPE_CHECKING:
    from toolkit.launch.endings import Display, Ending


def make_plan(
    registry: Registry,
    recipe: InstalledRecipe,
    request: Request,
    machine: Machine | None = None,
    dry_run: bool = True,
) -> Plan:
    """Except in a dry run, this also reserves the run folder if it is a new numbered one."""
    from toolkit.api import core_hooks

    machine, hooks = machine or detect_machine(), registry.hooks_for(recipe, core_hooks)
    flags = (*request.flags, *slurm_job.job_values(request.flags))
    request = replace(request, flags=flags, dry_run=dry_run)
    while True:
        plan = plan_as_asked(recipe, hooks, request, machine)
        if plan.submits:
            submission.adapt(plan, _job_command(plan), dry_run)
        if dry_run or not _lost_its_folder(plan):
            break
    notes = filter(None, (plan.fallback, _smaller_job(plan)))
    plan.findings = by_severity([*plan.findings, *notes, *registry.warnings(recipe)])
    return plan


def launch(plan: Plan, display: "Display") -> "Ending":
    """Trains here, until the run ends. Raises `UserError` if it is refused before it starts."""
    from toolkit.launch.driver import drive

    assert plan.run
    return drive(plan.run, plan.recipe.plugins[0].name, plan.machine, plan.hooks, display)


def command(plan: Plan, without: tuple[str, ...], added: list[str]) -> list[str]:
    """The arguments of `toolkit` that reproduce this plan in another shell."""
    words = ["recipe", plan.recipe.name]
    words += ["--profile", plan.profile] if plan.profile else []
    # The next shell may not have the variables that this one had.
    from_variables = [
        f"{flag(name)}={os.environ[source[1:]]}"
        for name, source in plan.sources.items()
        if source.startswith("$")
    ]
    for word in (*from_variables, *plan.request.words, *as_flags(plan.fitted)):
        name, equals, value = word.partition("=")
        if name not in (*without, "--profile", "--output-dir"):
            words += [name, value] if equals and not value.startswith("-") else [word]
    extra = plan.request.extra_args
    return [*words, *added, *(["--", *extra] if extra else [])]


def _job_command(plan: Plan) -> list[str]:
    assert plan.run
    planning = ("--hardware", "--rehearse") if plan.request.only_plans else ()
    return command(plan, ("--dry-run", "--json", *planning), ["--output-dir", str(plan.run.folder)])


def _lost_its_folder(plan: Plan) -> bool:
    """Reserve the new numbered folder. True if a concurrent run took it first."""
    if plan.run is None or plan.complete or plan.sources.get("output_dir") != DEFAULT:
        return False
    taken = plan.run.folder.exists()
    if has_errors(f for f in plan.findings if not (taken and f.scope == "folder")):
        return False  # A refused run makes no folder.
    return not reserve_folder(plan.run)


def _smaller_job(plan: Plan) -> Finding | None:
    has_local = plan.run and plan.run.profile != LOCAL and LOCAL in plan.recipe.profiles
    if plan.hardware or not (has_local and has_errors(plan.findings, DOES_NOT_FIT)):
        return None
    words = ["toolkit", "recipe", plan.recipe.name, "--profile", LOCAL]
    message = "The same code runs on this machine at a small size:"
    return Finding("info", "try-local", message, shlex.join(words))
