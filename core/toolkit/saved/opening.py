"""Resolves a command's RUN argument to a saved model and its plugins. Nothing here writes."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from toolkit.machine.detection import Machine
from toolkit.plugins.hooks import Hooks
from toolkit.plugins.registry import Registry
from toolkit.runs.checkpoints import (
    MANIFEST,
    Checkpoint,
    find_damage,
    list_checkpoints,
    read_manifest,
)
from toolkit.runs.control import Control
from toolkit.runs.events import final_step, last_completion
from toolkit.runs.folder import FINAL, RUN_FILE
from toolkit.runs.index import find_run
from toolkit.runs.retention import hold
from toolkit.runs.run import Run, known_settings, read_run_file, restore_run
from toolkit.saved.model import SavedModel
from toolkit.support.files import local_path
from toolkit.support.findings import UserError


@dataclass(frozen=True)
class Opened:
    saved: SavedModel
    candidates: list[Hooks]
    """The hooks of its recipe, or of every recipe for a folder that belongs to no run."""
    working_directory: Path
    """What relative paths in the settings start from."""

    def call(self, hook: str, **arguments: Any) -> Any:
        """The first result of a hook."""
        for hooks in self.candidates:
            with self.blaming(hooks, hook):
                if (result := getattr(hooks.call, hook)(**arguments)) is not None:
                    return result
        return None

    @contextmanager
    def blaming(self, hooks: Hooks, hook: str) -> Iterator[None]:
        """Run hooks in the run's working directory, redirect stdout, and explain any error."""
        quiet = warnings.catch_warnings(action="ignore")  # In training, these only go to the log.
        try:
            with chdir(self.working_directory), redirect_stdout(sys.stderr), quiet:
                yield
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # Such as a full disk, or `| head`.
                raise
            raise UserError.of(hooks.explain(hook, error)) from None


def open_saved(name: str, newest: bool = True) -> Opened:
    """A run folder stands for its newest model: `final/`, unless it has trained on since.

    Without `newest`: `final/`, else the last checkpoint, else the run folder itself. While the
    result exists, a live run does not prune the checkpoint that it stands for.
    """
    typed, registry = find_saved(name), Registry.discover()
    for path in (typed, typed.resolve()):  # As typed first: checkpoints/ may link to another disk.
        if folder := _run_folder(path):
            choose = _newest if newest else _finished
            while True:
                chosen = choose(folder) if path == folder else path
                held = hold(chosen)
                if chosen.exists() or chosen == path:  # Else it was pruned in this instant.
                    break
            opened = _open_run(registry, folder, chosen)
            twin = opened.saved.run.resume if opened.saved.run else None
            for descriptor in filter(None, (held, hold(twin.path) if twin else None)):
                weakref.finalize(opened, os.close, descriptor)
            return opened
    if (path / MANIFEST).is_file():
        return _open_lone_checkpoint(registry, path)
    everyone = [registry.hooks_for(recipe) for recipe in registry.recipes]
    return Opened(SavedModel(path), everyone, Path.cwd())


def find_saved(name: str) -> Path:
    """A folder, or else the run that `toolkit status` knows by this name."""
    path = local_path(name).absolute()
    if name and path.is_dir():
        return path
    if not name or "/" in name or path.exists():
        raise UserError(f"{name} is not a folder.", "Give a run, a checkpoint or a model's folder.")
    return find_run(name)


def refuse_if_damaged(path: Path) -> None:
    """Verify a checkpoint's checksums. Any other folder has none, and passes."""
    if (path / MANIFEST).is_file() and (damage := find_damage(path)):
        message = f"The checkpoint {path} is damaged: {damage}."
        raise UserError(message, "Copy it again, or name another.", code="damaged")


def _run_folder(path: Path) -> Path | None:
    folder = path
    if (path / MANIFEST).is_file():
        folder = path.parent.parent
    elif path.name == FINAL and not (path / RUN_FILE).is_file():
        folder = path.parent
    return folder if (folder / RUN_FILE).is_file() else None


def _newest(folder: Path) -> Path:
    checkpoints, final = list_checkpoints(folder), folder / FINAL
    if final.is_dir():
        step = last_completion(folder).get("step")
        if not checkpoints or step is None or checkpoints[-1].step <= step:
            return final
    if not checkpoints:
        fix = "Wait for its first checkpoint. --save-steps sets how often one is written."
        raise UserError(f"{folder} has no checkpoint and no final/.", fix)
    return checkpoints[-1].path


def _finished(folder: Path) -> Path:
    places = [folder, *(saved.path for saved in list_checkpoints(folder))]
    return folder / FINAL if (folder / FINAL).is_dir() else places[-1]


def _open_run(registry: Registry, folder: Path, path: Path) -> Opened:
    stored = read_run_file(folder / RUN_FILE)
    recipe = registry.find_stored(stored)
    run = _validated(folder, lambda: restore_run(folder / RUN_FILE, stored, recipe.settings, 0))
    if checkpoint := Checkpoint.at(path):
        step: int | None = checkpoint.step
    else:
        step = final_step(folder)
        twins = (saved for saved in list_checkpoints(folder) if saved.step == step)
        checkpoint = next((c for c in twins if not find_damage(c.path, checksums=False)), None)
    began_in = Path(stored.get("working_directory", "."))
    return Opened(
        SavedModel(path, step, replace(run, resume=checkpoint)),
        [registry.hooks_for(recipe)],
        began_in if os.access(began_in, os.X_OK) else Path.cwd(),
    )


def _open_lone_checkpoint(registry: Registry, path: Path) -> Opened:
    manifest = read_manifest(path)
    recipe = registry.find(manifest["recipe"])
    values = {**known_settings(manifest, recipe.settings), "output_dir": str(path.parent.parent)}
    settings = _validated(path, lambda: recipe.settings.model_validate(values))
    run = Run(recipe.name, settings, resume=Checkpoint(manifest["step"], path))
    return Opened(SavedModel(path, manifest["step"], run), [registry.hooks_for(recipe)], Path.cwd())


def _validated(place: Path, build: Callable[[], Any]) -> Any:
    try:
        return build()
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (KeyError, TypeError) as error:
        problem = f"{type(error).__name__}: {error}"
    message = f"The settings that are stored in {place} cannot be used ({problem})."
    raise UserError(message, "Install the version of its plugin that trained it.", code="damaged")


def choose_device(
    saved: SavedModel, wanted: str, machine: Machine, say: Callable[[str], None]
) -> str:
    has_gpu = any(accelerator.kind == "cuda" for accelerator in machine.accelerators)
    if wanted == "cuda" and not has_gpu:
        why = machine.accelerator_problem or ""
        raise UserError(
            f"--device cuda: this machine has no GPU. {why}".strip(), "Pass --device cpu."
        )
    if wanted != "auto":
        return wanted
    run = saved.run
    if not has_gpu or (run and run.settings.device == "cpu"):
        return "cpu"
    if run and Control(run.folder, 0).is_live():
        say("The run is training, so its GPUs' memory is left to it. --device cuda uses a GPU.")
        return "cpu"
    return "cuda"
