"""`toolkit list`, `toolkit plugins` and `toolkit doctor`."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from toolkit.cli.output import show_findings, show_rows, terminal
from toolkit.machine.detection import Machine, detect_machine
from toolkit.plugins.installed import InstalledRecipe, Plugin
from toolkit.plugins.registry import DISABLE_VARIABLE, Registry
from toolkit.runs.run import library_versions
from toolkit.support import units
from toolkit.support.probe import run_probe


def list_recipes(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the installed recipes."""
    registry = Registry.discover()
    if as_json:
        listed = [
            {
                "name": recipe.name,
                "summary": recipe.summary,
                "plugin": recipe.plugins[0].name,
                "version": recipe.plugins[0].version,
                "profiles": list(recipe.profiles),
            }
            for recipe in registry.recipes
        ]
        print(json.dumps(listed, indent=2))
    elif registry.recipes:
        show_rows(terminal(), ((recipe.name, _about(recipe)) for recipe in registry.recipes))
    else:
        print("No recipes are installed. `toolkit plugins` shows the plugins.")
    _warn_of_broken(registry)


def list_plugins() -> None:
    """List the plugins, their hooks, and why any is broken."""
    show_rows(terminal(), ((plugin.name, _state(plugin)) for plugin in Registry.discover().plugins))


def doctor(
    test: Annotated[
        bool, typer.Option("--test", help="Run each tuned kernel against its plain reference.")
    ] = False,
) -> None:
    """Show this machine's devices, memory, disk and libraries, and what can run on it."""
    console, machine, registry = terminal(), detect_machine(), Registry.discover()
    gpus = [
        ", ".join(filter(None, (gpu.name, units.size(gpu.memory_bytes), gpu.problem)))
        for gpu in machine.accelerators
    ]
    problem = f" ({machine.accelerator_problem})" if machine.accelerator_problem else ""
    bf16 = "with" if machine.cpu_bf16 else "without"
    versions = [f"{name} {version or 'MISSING'}" for name, version in library_versions().items()]
    rows = [
        ("Accelerators", "\n".join(gpus) or f"none{problem}"),
        ("CPU", f"{units.counted(machine.cpu_count, 'core')}, {bf16} bf16 instructions"),
        ("Memory", units.size(machine.memory_bytes)),
        ("Disk", f"{units.size(shutil.disk_usage(Path.cwd()).free)} free in this folder"),
        ("Libraries", ", ".join(versions)),
    ]
    show_rows(console, rows)
    console.print()
    if test:
        return _test_kernels(machine)
    verdicts = [
        (
            f"{recipe.name} --profile {profile}" if profile else recipe.name,
            _verdict(registry, recipe, profile, machine),
        )
        for recipe in registry.recipes
        for profile in (None, *recipe.profiles)
    ]
    show_rows(console, verdicts)
    _warn_of_broken(registry)


def _test_kernels(machine: Machine) -> None:
    from toolkit.planning.defaults import fastest_precision

    gpus = [gpu for gpu in machine.accelerators if gpu.kind == "cuda"]
    device = "cuda" if gpus else "cpu"
    precision, console = fastest_precision(device, machine, workers=1), terminal()
    where = f"on {gpus[0].name if gpus else 'the CPU'} in {precision}"
    console.print(f"Each kernel against its plain path, {where}. This compiles for a minute.\n")
    trials = run_probe("toolkit.training.torch.kernels.self_test:run", device, precision)
    show_rows(console, ((name, f"FAILED: {why}" if why else "ok") for name, why in trials.items()))
    if not gpus:
        console.print("\nFlex attention and flash-linear-attention are for GPUs, and were not run.")
    elif not find_spec("fla"):
        console.print("\nflash-linear-attention is not installed. The gpu extra has it.")
    if any(trials.values()):
        raise typer.Exit(1)


def _verdict(
    registry: Registry, recipe: InstalledRecipe, profile: str | None, machine: Machine
) -> str:
    from toolkit.api.launching import make_plan
    from toolkit.planning.capacity import DOES_NOT_FIT
    from toolkit.planning.plan import Request

    plan = make_plan(registry, recipe, Request(profile, may_fall_back=False), machine)
    errors = [finding for finding in plan.findings if finding.severity == "error"]
    if too_big := [finding.message for finding in errors if finding.scope in DOES_NOT_FIT]:
        return "\n".join(["cannot run here", *too_big])
    if errors:
        return "\n".join(["fits this machine, but:", *(finding.message for finding in errors)])
    return "ready"


def _about(recipe: InstalledRecipe) -> str:
    profiles = f"; profiles: {', '.join(recipe.profiles)}" if recipe.profiles else ""
    return (
        f"{recipe.summary}\nplugin {recipe.plugins[0].name} {recipe.plugins[0].version}{profiles}"
    )


def _state(plugin: Plugin) -> str:
    origin = f"{plugin.distribution} {plugin.version}"
    if plugin.disabled:
        return f"{origin}\ndisabled by {DISABLE_VARIABLE}"
    if plugin.broken:
        return f"{origin}\nbroken: {plugin.broken}"
    names = ", ".join(recipe.name for recipe in plugin.recipes)
    role = f"recipes: {names}" if names else "add-on: takes part in every run"
    return f"{origin}\n{role}\nhooks: {', '.join(plugin.hooks) or 'none'}"


def _warn_of_broken(registry: Registry) -> None:
    if broken := registry.warnings():
        show_findings(terminal(stderr=True), broken)
