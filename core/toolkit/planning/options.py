"""What `--hardware`, `--fit`, `--rehearse` and `--force` do to a plan."""

import re
import sys
from contextlib import suppress
from dataclasses import replace

from toolkit.machine.catalog import Hardware
from toolkit.machine.detection import Machine
from toolkit.planning.autofit import Choice, choose
from toolkit.planning.capacity import DOES_NOT_FIT, Room, needed_bytes
from toolkit.planning.plan import Plan, Request, build_plan
from toolkit.plugins.hooks import Hooks
from toolkit.plugins.installed import InstalledRecipe
from toolkit.settings.resolve import Value
from toolkit.settings.roles import data_fields
from toolkit.settings.spellings import as_flags, flag
from toolkit.support import units
from toolkit.support.findings import Finding, UserError, has_errors

# Errors in these scopes leave the model and its layout valid, so it can still be rehearsed.
_NO_BAR_TO_REHEARSAL = ("devices", "memory", "disk", "folder", "host", "source", "data")
_FLAG = re.compile(r"--[a-z][\w-]*")


def plan_as_asked(recipe: InstalledRecipe, hooks: Hooks, request: Request, here: Machine) -> Plan:
    plan, hardware = _plan_for_hardware(recipe, hooks, request, here)
    if plan.run is None or plan.misread:
        if request.only_plans:  # This machine's size is beside the point.
            plan.drop_findings(*DOES_NOT_FIT, "disk")
        _drop_follow_on_errors(plan)
        return plan
    # A login node's memory says nothing about the job's, which is fitted when it starts.
    if request.fit and (hardware or not plan.submits):
        plan = _fit(plan)
    _advise(plan)
    if request.only_plans:
        _excuse_this_machine(plan, hardware)
    if request.hardware and not hardware:
        message = "This run is on the CPU, so it is planned for this machine and not --hardware."
        plan.findings.append(Finding("warning", "hardware", message, "Pass --device cuda."))
    if request.rehearse:
        _rehearse(plan)
    if request.force:
        plan.findings = [_forced(finding) for finding in plan.findings]
    return plan


def _drop_follow_on_errors(plan: Plan) -> None:
    """A misread setting leaves a default in its place, and the checks have then judged that.

    Only the findings that name another of the user's flags or values are kept.
    """
    if plan.run is None:
        return
    settings, given = plan.run.settings, plan.run.given
    mistakes = [finding for finding in plan.findings if has_errors([finding], ["settings"])]
    misread = {word for f in mistakes for word in _FLAG.findall(f"{f.message} {f.fix}")}
    values = (getattr(settings, name) for name in given)
    items = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
    named = {*map(flag, given), *(item for item in items if isinstance(item, str) and item)}

    def is_the_user_s(message: str) -> bool:
        found = (name for name in named if name in message)
        whole = any(re.search(rf"(?<![\w-]){re.escape(n)}(?![\w-])", message) for n in found)
        return whole and misread.isdisjoint(_FLAG.findall(message))

    plan.findings = [
        f
        for f in plan.findings
        if f.scope == "settings" or f.code in ("encoding", "plugin") or is_the_user_s(f.message)
    ]


def _plan_for_hardware(
    recipe: InstalledRecipe, hooks: Hooks, request: Request, here: Machine
) -> tuple[Plan, Hardware | None]:
    try:
        hardware = None if request.hardware is None else Hardware.parse(request.hardware)
    except UserError as error:
        hardware, request = None, replace(request, mistakes=(*request.mistakes, *error.findings))
    plan = build_plan(recipe, hooks, request, hardware.machine() if hardware else here)
    device = plan.run.settings.device if plan.run else "cuda"
    if hardware and hardware.any_kind and device != "cuda":
        return build_plan(recipe, hooks, request, hardware.machine(device)), hardware
    if hardware and device == "cpu":
        return build_plan(recipe, hooks, request, here), None
    return plan, hardware


def _choose(plan: Plan) -> tuple[Choice, Room] | None:
    run = plan.run
    room = run and Room.find(run.settings, plan.machine)
    if not (run and room and plan.description.peak_memory_parts):
        return None
    # If `describe` raises for other batch sizes, offer no choice.
    with suppress(Exception):
        return choose(run.settings, room, plan.estimate), room
    return None


def _fit(plan: Plan) -> Plan:
    assert plan.run
    before, found = plan.run.settings, _choose(plan)
    if found is None or has_errors(plan.findings, ["batch"]):
        message = "--fit changed nothing: it needs an estimate, devices, and a batch that divides."
        plan.findings.append(Finding("warning", "fit", message))
        return plan
    choice, _ = found
    if not choice.changes:
        plan.findings.append(Finding("info", "fit", "--fit changed nothing."))
        return plan
    # Pin the global batch, or a recipe would derive it again from the smaller micro-batch.
    values = {**choice.changes, "global_batch_size": before.global_batch_size}
    flags = (Value(name, value, "--fit") for name, value in values.items())
    request = replace(plan.request, profile=plan.profile, flags=(*plan.request.flags, *flags))
    fitted = build_plan(plan.recipe, plan.hooks, request, plan.machine)
    fitted.fitted, fitted.fallback = values, plan.fallback
    fitted.sources["global_batch_size"] = plan.sources.get("global_batch_size", "recipe")
    changes = [f"{n} from {getattr(before, n)} to {value}" for n, value in choice.changes.items()]
    was = units.size(needed_bytes(before, plan.description) or 0)
    message = (
        f"--fit changed {', '.join(changes)}. The estimate falls from {was} to "
        f"{units.size(choice.peak_bytes)}, and the global batch stays {before.global_batch_size}."
    )
    fix = f"The same without --fit: {' '.join(as_flags(values))}"
    fitted.findings.append(Finding("info", "fit", message, fix))
    return fitted


def _advise(plan: Plan) -> None:
    """Add a fix to each memory finding. That needs the recipe's `describe`, so it is done here."""
    for index, finding in enumerate(plan.findings):
        if finding.scope == "memory" and not finding.fix and plan.run and (found := _choose(plan)):
            choice, room = found
            plan.findings[index] = replace(finding, fix=choice.advice(plan.run.settings, room))


def _excuse_this_machine(plan: Plan, hardware: Hardware | None) -> None:
    """Downgrade errors about this machine to warnings, for a plan that will run elsewhere."""
    assert plan.run
    settings, excused = plan.run.settings, {"disk", "folder", "host"}
    # Missing data that the user named may be a typo.
    if not plan.run.given & data_fields(type(settings)):
        excused.add("source")
    if hardware:
        if settings.nproc < hardware.count:
            message = f"This run uses {settings.nproc} of the {hardware.count} devices."
            plan.findings.append(Finding("info", "hardware", message, "--nproc sets how many."))
        plan.drop_findings("disk")
    elif not Room.find(settings, plan.machine):
        excused |= {*DOES_NOT_FIT}
    plan.findings = [
        replace(f, severity="warning") if f.severity == "error" and f.scope in excused else f
        for f in plan.findings
    ]
    plan.hardware = hardware


def _rehearse(plan: Plan) -> None:
    from toolkit.planning.rehearsal import rehearse

    assert plan.run
    if not plan.run.settings.uses_loop:
        message = f"Only the toolkit's loop can be rehearsed, and {plan.run.recipe} has its own."
        plan.findings.append(Finding("info", "rehearsal", message))
        return
    if has_errors(
        finding for finding in plan.findings if finding.scope not in _NO_BAR_TO_REHEARSAL
    ):
        message = "Nothing is rehearsed until these errors are mended."
        plan.findings.append(Finding("info", "rehearsal", message))
        return
    if sys.stderr.isatty():
        print("Tracing a step on fake tensors...", file=sys.stderr)
    try:
        plan.rehearsal = rehearse(plan.run, plan.recipe.plugins[0].name, plan.description)
    except UserError as error:
        plan.findings += error.findings
        return
    plan.findings += plan.rehearsal.findings
    # Do not repeat a memory finding that the estimate has already raised.
    said = {finding.severity for finding in plan.findings if finding.scope == "memory"}
    verdicts = plan.rehearsal.judge(plan.run.settings, Room.find(plan.run.settings, plan.machine))
    fix = "Lower --micro-batch-size, or use more or larger devices."
    plan.findings += [replace(f, fix=fix) for f in verdicts if not said & {f.severity, "error"}]


def _forced(finding: Finding) -> Finding:
    if not has_errors([finding], ["memory", "disk"]):
        return finding
    fix = f"--force overrides this. {finding.fix}".strip()
    return replace(finding, severity="warning", fix=fix)
