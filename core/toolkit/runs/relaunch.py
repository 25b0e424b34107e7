"""From `run.json` back to the command that goes on with the run."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from toolkit import files
from toolkit.findings import UserError
from toolkit.launch.slurm import SCRIPT
from toolkit.registry import InstalledRecipe, Registry
from toolkit.runs.changes import free_settings
from toolkit.runs.checkpoints import list_checkpoints
from toolkit.runs.run import RUN_FILE, read_run_file
from toolkit.settings import spellings

# These were meant for one launch.
_NOT_KEPT = ("output_dir", "resume_from_checkpoint", "resume_with_changes", "stop_at_step")
_PLACING = ("node_rank", "master_addr", "master_port")  # These may come from the new shell.
_WORKERS = {"nproc", "gpu_count", "workers"}  # Several ways to say one thing.


def relaunch(folder: Path, flags: list[str]) -> NoReturn:
    """Become `toolkit recipe`, with the stored settings and then `flags`."""
    if not (folder / RUN_FILE).exists():
        again = f"Run `sbatch {SCRIPT}` in it." if (folder / SCRIPT).exists() else "Start it again."
        raise UserError(f"{folder} never got as far as a launch.", again, code="run")
    if any(word.partition("=")[0] == "--config" for word in flags):
        message = "The stored settings would outrank those of --config."
        raise UserError(message, "Give what is to change as flags.", code="setting")
    stored = read_run_file(folder / RUN_FILE)
    recipe = Registry.discover().find(f"{stored['plugin']}:{stored['recipe'].rpartition(':')[2]}")
    words = ["recipe", recipe.name]
    words += ["--profile", stored["profile"]] if stored.get("profile") else []
    variables = spellings.variables(recipe.settings)
    placed = {name for v, name in variables.items() if name in _PLACING and os.environ.get(v)}
    values = _values(recipe, stored, _named(recipe, flags) | placed)
    if unwritable := {name: value for name, value in values.items() if not _fits_a_flag(value)}:
        config = folder / ".control" / "resume.yaml"
        config.parent.mkdir(exist_ok=True)
        files.write_text(config, yaml.safe_dump(unwritable))
        words += ["--config", str(config)]
    for name, value in values.items():
        words += [] if name in unwritable else _as_flags(recipe, name, value)
    words.append(f"--output-dir={folder}")
    # With no checkpoint of its own yet, it starts from where it did before.
    start = "latest" if list_checkpoints(folder) else (stored.get("resume") or {}).get("path")
    if start:
        words.append(f"--resume-from-checkpoint={start}")
    words += [*flags, "--", *stored["extra_args"]] if stored.get("extra_args") else flags

    with suppress(OSError):  # On another machine it may be gone, and this one may do.
        os.chdir(stored.get("working_directory", "."))
    # This shell's variables are not the run's, but for those that place a node among the others.
    foreign = {v for v, name in variables.items() if name not in _PLACING}
    env = {name: value for name, value in os.environ.items() if name not in foreign}
    os.execve(sys.executable, [sys.executable, "-P", "-m", "toolkit", *words], env)


def _values(recipe: InstalledRecipe, stored: Mapping[str, Any], named: set[str]) -> dict[str, Any]:
    """What the user gave, and whatever else of the maths the recipe would not choose today."""
    fields, free = recipe.settings.model_fields, free_settings(recipe.settings)
    defaults = {name: field.default for name, field in fields.items()}
    defaults |= {**recipe.values, **recipe.profiles.get(stored.get("profile") or "", {})}
    left_out = {*_NOT_KEPT, *named, "node_rank"}
    if "num_train_epochs" in named:
        left_out.add("max_steps")
    if named & _WORKERS:
        left_out |= _WORKERS
    if named & {*_WORKERS, "nnodes", "micro_batch_size", "global_batch_size"}:
        left_out |= {"gradient_accumulation_steps", "workers"}  # They follow from the others.
    kept = {*stored.get("given", ()), "global_batch_size"}  # Which a recipe may derive anew.
    return {
        name: value
        for name, value in stored["settings"].items()
        if name in fields
        and name not in left_out
        and (name in kept or not (name in free or _same(value, defaults[name])))
    }


def _same(stored: object, default: object) -> bool:
    return stored == (list(default) if isinstance(default, tuple) else default)


def _named(recipe: InstalledRecipe, flags: list[str]) -> set[str]:
    """The settings that `flags` give, under any spelling."""
    names = {spellings.flag(name): name for name in recipe.settings.model_fields}
    names |= spellings.other_flags(recipe.settings)
    return {names[flag] for word in flags if (flag := word.partition("=")[0]) in names}


def _fits_a_flag(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(item, str | int | float) for item in items)


def _as_flags(recipe: InstalledRecipe, name: str, value: Any) -> Iterator[str]:
    flag = spellings.flag(name)
    if isinstance(value, bool) and spellings.value_type(recipe.settings, name) is not str:
        yield flag if value else f"--no-{flag[2:]}"
    else:
        yield from (f"{flag}={item}" for item in (value if isinstance(value, list) else [value]))
