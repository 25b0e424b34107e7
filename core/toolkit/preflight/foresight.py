"""What `--hardware`, `--fit`, `--rehearse` and `--force` do to a plan."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from toolkit import units
from toolkit.findings import Finding, UserError, has_errors
from toolkit.launch import slurm
from toolkit.preflight.fit import DOES_NOT_FIT, Room, needed_bytes
from toolkit.preflight.fitting import Choice, as_flags, choose
from toolkit.preflight.hardware import Hardware
from toolkit.preflight.machine import Machine
from toolkit.preflight.plan import Plan, Request, by_severity, make_plan
from toolkit.registry import InstalledRecipe, Registry
from toolkit.settings.common import core_view
from toolkit.settings.resolve import Value

_FORCEABLE = ("memory", "disk")
_SAID_ONCE = ("local-profile", "hardware")  # A second plan would not find these again.
_NO_DATA = ("data", "hub")
_ABOUT_THIS_MACHINE = ("disk", "port", "output-dir", "compile", "folder-has-run", "folder-in-use")
# Errors that leave the model and its layout whole, and so leave something to rehearse.
_NO_BAR_TO_REHEARSAL = (*_ABOUT_THIS_MACHINE, *DOES_NOT_FIT, *_NO_DATA, "record", "tokenizer")


@dataclass(frozen=True)
class Foresight:
    """Flags about one invocation. They are no settings, so a run does not store them."""

    hardware: str | None = None
    fit: bool = False
    rehearse: bool = False
    force: bool = False

    @property
    def only_plans(self) -> bool:
        return self.hardware is not None or self.rehearse


def foresee(
    registry: Registry, recipe: InstalledRecipe, request: Request, here: Machine, asked: Foresight
) -> Plan:
    def plan_for(machine: Machine, *fitted: Value) -> Plan:
        flags = (*request.flags, *fitted)
        return make_plan(registry, recipe, replace(request, flags=flags), machine)

    hardware = None
    request = replace(request, may_fall_back=request.may_fall_back and not asked.only_plans)
    request = replace(request, may_save_memory=not asked.fit)
    try:
        hardware = None if asked.hardware is None else Hardware.parse(asked.hardware)
    except UserError as error:
        request = replace(request, mistakes=(*request.mistakes, *error.findings))
    plan = plan_for(hardware.machine() if hardware else here)
    if hardware and hardware.any_kind and plan.run and plan.run.settings.device != "cuda":
        plan = plan_for(hardware.machine(plan.run.settings.device))
    if plan.run is None or plan.misread:
        if asked.only_plans:  # This machine's size is beside the point.
            beside = (*DOES_NOT_FIT, "disk", "try-local")
            plan.findings = [finding for finding in plan.findings if finding.code not in beside]
        return plan
    if hardware and not hardware.any_kind and plan.run.settings.device == "cpu":
        hardware, plan = None, plan_for(here)
        message = "This run is on the CPU, so it is planned for this machine and not --hardware."
        plan.findings.append(Finding("warning", "hardware", message, "Pass --device cuda."))

    # A login node's memory says nothing of the job's, which is fitted when it starts.
    submits = plan.run and core_view(plan.run.settings).slurm and not slurm.own_job()
    if asked.fit and (hardware or not submits):
        request = replace(request, profile=plan.profile)
        plan = _fit(plan, plan_for)
    _advise(plan)
    if asked.only_plans:
        _excuse_this_machine(plan, hardware)
    if asked.rehearse:
        _rehearse(plan)
    plan.findings = [_forced(f, asked.force) if f.code in _FORCEABLE else f for f in plan.findings]
    if not has_errors(finding for finding in plan.findings if finding.code in DOES_NOT_FIT):
        plan.findings = [finding for finding in plan.findings if finding.code != "try-local"]
    plan.findings = by_severity(plan.findings)
    return plan


def _choose(plan: Plan) -> tuple[Choice, Room] | None:
    run = plan.run
    room = run and Room.find(run.settings, plan.machine)
    if not (run and room and plan.description.peak_memory_parts):
        return None
    # A hook that fails on other sizes than the plan's has no choice to offer.
    with suppress(Exception):
        return choose(run.settings, room, plan.estimate), room
    return None


def _fit(plan: Plan, plan_for: Callable[..., Plan]) -> Plan:
    assert plan.run
    before, found = plan.run.settings, _choose(plan)
    if found is None or any(finding.code == "batch" for finding in plan.findings):
        message = "--fit changed nothing: it needs an estimate, devices, and a batch that divides."
        plan.findings.append(Finding("warning", "fit", message))
        return plan
    choice, _ = found
    if not choice.changes:
        plan.findings.append(Finding("info", "fit", "--fit changed nothing."))
        return plan
    # Given, or a recipe would derive it anew from the smaller micro-batch.
    values = {**choice.changes, "global_batch_size": before.global_batch_size}
    flags = (Value(name, value, "--fit") for name, value in values.items())
    fitted = plan_for(plan.machine, *flags)
    fitted.fitted = values
    fitted.sources["global_batch_size"] = plan.sources.get("global_batch_size", "recipe")
    fitted.findings += [finding for finding in plan.findings if finding.code in _SAID_ONCE]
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
    """A verdict on the estimate comes with no fix, since finding one takes the recipe's hook."""
    for index, finding in enumerate(plan.findings):
        if finding.code == "memory" and not finding.fix and plan.run and (found := _choose(plan)):
            choice, room = found
            plan.findings[index] = replace(finding, fix=choice.advice(plan.run.settings, room))


def _excuse_this_machine(plan: Plan, hardware: Hardware | None) -> None:
    """What only this machine lacks is no fault of a plan that will run on another."""
    assert plan.run
    settings, excused = plan.run.settings, {*_ABOUT_THIS_MACHINE}
    if not plan.run.given & {*settings.data_settings, "data_path"}:  # Else it may be a typo.
        excused |= {*_NO_DATA}
    if hardware:
        if settings.nproc < hardware.count:
            message = f"This run uses {settings.nproc} of the {hardware.count} devices."
            plan.findings.append(Finding("info", "hardware", message, "--nproc sets how many."))
        plan.findings = [f for f in plan.findings if f.code not in ("disk", "try-local")]
    elif not Room.find(settings, plan.machine):
        excused |= {*DOES_NOT_FIT}
    plan.findings = [
        replace(f, severity="warning") if f.severity == "error" and f.code in excused else f
        for f in plan.findings
    ]
    plan.hardware = hardware


def _rehearse(plan: Plan) -> None:
    from toolkit.preflight.rehearsal import rehearse

    assert plan.run
    if has_errors(finding for finding in plan.findings if finding.code not in _NO_BAR_TO_REHEARSAL):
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
    # The estimate's own verdict is not said twice.
    said = {finding.severity for finding in plan.findings if finding.code == "memory"}
    verdicts = plan.rehearsal.judge(plan.run.settings, Room.find(plan.run.settings, plan.machine))
    fix = "Lower --micro-batch-size, or use more or larger devices."
    plan.findings += [replace(f, fix=fix) for f in verdicts if not said & {f.severity, "error"}]


def _forced(finding: Finding, force: bool) -> Finding:
    if finding.severity != "error" or not force:
        return finding
    fix = f"--force overrides this. {finding.fix}".strip()
    return replace(finding, severity="warning", fix=fix)
