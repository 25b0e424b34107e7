"""Fetches a run from a URL, and rebuilds from `run.json` the request that resumes it."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.plugins.hooks import Hooks
from toolkit.plugins.installed import InstalledRecipe
from toolkit.plugins.registry import Registry
from toolkit.runs.changes import free_settings
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.folder import RUN_FILE
from toolkit.runs.run import read_run_file
from toolkit.runs.slurm_job import SCRIPT
from toolkit.settings import spellings
from toolkit.settings.common import WARM_UPS, with_unset
from toolkit.settings.roles import Role, with_role
from toolkit.support.findings import Finding, UserError
from toolkit.support.redaction import redact_values

# Settings that apply to one launch only.
_NOT_KEPT = ("output_dir", "resume_from_checkpoint", "resume_with_changes", "stop_at_step")
PLACING = ("node_rank", "master_addr", "master_port")  # These may come from the new shell.


@dataclass(frozen=True)
class Continuation:
    recipe: InstalledRecipe
    profile: str | None
    values: dict[str, Any]
    extra_args: list[str]
    warnings: list[Finding]


def fetch_run(
    registry: Registry, url: str, folder: Path | None, say: Callable[[str], None]
) -> Path:
    """The run folder that an add-on makes from `url`."""
    hooks = Hooks({plugin.name: plugin.module for plugin in registry.usable if not plugin.recipes})
    try:
        fetched = hooks.call.fetch_run(url=url, folder=folder, say=say)
    except (Exception, SystemExit) as error:
        raise UserError.of(hooks.explain("fetch_run", error)) from None
    if fetched is None:
        fix = "`toolkit plugins` shows whether the add-on that stored it is broken or disabled."
        raise UserError(f"No add-on can fetch a run from {redact_values(url)}.", fix, code="run")
    return Path(fetched).absolute()


def enter_run(registry: Registry, folder: Path, changed: Iterable[str]) -> Continuation:
    """The stored request, without the settings in `changed` (flags or field names).

    It also gives this process the run's working directory, and unsets the variables that would
    change the run's settings.
    """
    if not (folder / RUN_FILE).exists():
        again = f"Run `sbatch {SCRIPT}` in it." if (folder / SCRIPT).exists() else "Start it again."
        raise UserError(f"{folder} never got as far as a launch.", again, code="run")
    stored, keys = read_run_file(folder / RUN_FILE), {*map(spellings.key, changed)}
    recipe = registry.find_stored(stored)
    names = spellings.by_key(recipe.settings)
    if "config" in keys:
        message = "The stored settings would outrank those of --config."
        raise UserError(message, "Give what is to change as flags.", code="setting")
    named = {names[key] for key in keys if key in names}
    for variable, name in spellings.variables(recipe.settings).items():
        if name not in PLACING:
            os.environ.pop(variable, None)
        elif os.environ.get(variable):
            named.add(name)
    with suppress(OSError):  # If it is missing on this machine, stay in the current directory.
        os.chdir(stored.get("working_directory", "."))

    values = _values(recipe, stored, named) | {"output_dir": str(folder)}
    # A run with no checkpoint of its own restarts from its original starting checkpoint.
    if start := "latest" if list_checkpoints(folder) else (stored.get("resume") or {}).get("path"):
        values["resume_from_checkpoint"] = start
    fix = "It belongs to an add-on that is not installed. Install that to keep its effect."
    warnings = [
        Finding("warning", "plugin", f"The run goes on without {spellings.flag(name)}.", fix)
        for name in stored.get("add_on_settings", ())
        if name in stored["given"] and name not in recipe.settings.model_fields
    ]
    return Continuation(
        recipe, stored.get("profile"), values, stored.get("extra_args", []), warnings
    )


def _values(recipe: InstalledRecipe, stored: Mapping[str, Any], named: set[str]) -> dict[str, Any]:
    """The user's settings, plus any that affect training and differ from the current defaults."""
    kind = recipe.settings
    fields, free = kind.model_fields, free_settings(kind)
    defaults = {name: field.default for name, field in fields.items()}
    defaults |= {**recipe.values, **recipe.profiles.get(stored.get("profile") or "", {})}
    left_out = {*_NOT_KEPT, *named, "node_rank"}
    workers = {"nproc", *with_role(kind, Role.WORKERS, Role.WORLD_SIZE)}
    if named & {*with_role(kind, Role.EPOCHS)}:
        left_out.add("max_steps")
    if named & {*WARM_UPS}:
        left_out |= {*WARM_UPS}
    if named & workers:
        left_out |= workers
    if "nnodes" in named:
        left_out |= {*with_role(kind, Role.WORLD_SIZE)}
    if named & {*workers, "nnodes", "micro_batch_size", "global_batch_size"}:
        left_out |= {*with_role(kind, Role.ACCUMULATION)}  # It follows from the others.
    kept = {*stored.get("given", ()), "global_batch_size"}  # A recipe might derive it differently.
    return {
        name: value
        for name, value in with_unset(kind, stored["settings"]).items()
        if name in fields
        and name not in left_out
        and (name in kept or not (name in free or _same(value, defaults[name])))
    }


def _same(stored: object, default: object) -> bool:
    return stored == (list(default) if isinstance(default, tuple) else default)
