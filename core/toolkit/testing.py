"""Public: checks for a plugin's own tests. Each raises AssertionError, and says what is wrong."""

import filecmp
import inspect
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from toolkit import hookspecs
from toolkit.plugins.hooks import Hooks
from toolkit.plugins.installed import InstalledRecipe, Plugin
from toolkit.plugins.registry import GROUP, Registry, load_plugin
from toolkit.runs.checkpoints import checkpoint_path
from toolkit.runs.events import EventReader
from toolkit.runs.folder import FINAL
from toolkit.settings import resolve
from toolkit.support.findings import UserError
from toolkit.support.probe import run_probe

__all__ = ["check_plugin", "check_recipe"]

_FRAMEWORKS = {"torch", "transformers", "peft", "bitsandbytes", "mindspore", "jax", "tensorflow"}
_COMPARED = {"metrics": ("loss", "grad_norm", "lr", "tokens"), "eval": ("loss",)}


def check_plugin(name: str) -> None:
    """Check an installed plugin, by the name of its entry point, and train nothing.

    It must load with no framework imported, each hook must be marked and have the right arguments,
    and the values of each recipe and profile must be valid settings.
    """
    __tracebackhide__ = True
    try:
        problems = run_probe(f"{__name__}:_problems", name)  # This process may have torch already.
    except UserError as error:
        problems = [f"It ends the process that loads it: {error}"]
    if problems:
        raise AssertionError("\n- ".join([f"Plugin {name}:", *problems]))


def check_recipe(
    recipe: str, *flags: object, folder: str | Path, steps: int = 4
) -> list[dict[str, Any]]:
    """Train for `steps` in `folder`/whole, and again from the middle in `folder`/resumed.

    Each loss, each gradient norm and the safetensors in `final/` must be the same in both, bit for
    bit. `flags` should make the recipe small, and on a GPU include `--deterministic`. Returns the
    events of the first run.
    """
    __tracebackhide__ = True
    if steps < 2:
        raise ValueError("a resume needs at least 2 steps")
    whole, resumed, middle = Path(folder, "whole"), Path(folder, "resumed"), steps // 2
    # Our flags come first, since `flags` may end with arguments for an external engine.
    words = ["--max-steps", steps, "--save-steps", middle, "--logging-steps", 1, *flags]
    events = _train(recipe, whole, words)
    checkpoint = checkpoint_path(whole, middle)
    again = _train(recipe, resumed, ["--resume-from-checkpoint", checkpoint, *words])

    found = _figures(again)
    differences = [
        f"{field} at step {step} ({kind}) is {found.get((kind, step, field))}, and was {value}"
        for (kind, step, field), value in _figures(events).items()
        if step > middle and found.get((kind, step, field)) != value
    ]
    differences += [f"{FINAL}/{name} differs" for name in _changed(whole / FINAL, resumed / FINAL)]
    if differences:
        raise AssertionError(
            f"{recipe} does not resume exactly from step {middle}: {differences[0]}.\n"
            "The task's save and load must cover all that a step changes, and its samples must "
            "follow from the seed and the step alone."
        )
    return events


def _train(recipe: str, folder: Path, words: list[object]) -> list[dict[str, Any]]:
    __tracebackhide__ = True
    command = ["toolkit", "recipe", recipe, "--output-dir", str(folder), *map(str, words)]
    done = subprocess.run([sys.executable, "-P", "-m", *command], capture_output=True)
    events = [event for event, _ in EventReader(folder).read()]
    endings = [event["status"] for event in events if event["event"] == "finish"]
    if done.returncode or endings[-1:] != ["completed"]:
        shown = (done.stdout + done.stderr).decode(errors="replace")
        raise AssertionError(f"`{shlex.join(command)}` did not complete:\n{shown}")
    return events


def _figures(events: list[dict[str, Any]]) -> dict[tuple[str, int, str], Any]:
    return {
        (event["event"], event["step"], field): event.get(field)
        for event in events
        for field in _COMPARED.get(event["event"], ())
    }


def _changed(first: Path, second: Path) -> list[str]:
    """The safetensors files that differ. Libraries write other files in a varying order."""
    names = {
        str(path.relative_to(root))
        for root in (first, second)
        for path in root.rglob("*.safetensors")
    }
    _, different, absent = filecmp.cmpfiles(first, second, sorted(names), shallow=False)
    return different + absent


def _problems(name: str) -> list[str]:
    """In a new process, where this plugin is the first to be loaded."""
    points = entry_points(group=GROUP)
    if name not in points.names:
        return [f"It is not installed: {GROUP} has only {', '.join(sorted(points.names))}."]
    load_plugin(Plugin(name, "", ""), points[name])
    problems = [
        f"It imports {framework} when it is loaded. Import that inside the worker's hooks."
        for framework in sorted(_FRAMEWORKS & sys.modules.keys())
    ]
    registry = Registry.discover()
    plugin = next(plugin for plugin in registry.plugins if plugin.name == name)
    if not plugin.usable:
        return [*problems, f"It is broken: {plugin.broken}" if plugin.broken else "It is disabled."]
    problems += _hook_problems(plugin)
    for recipe in registry.recipes:
        if recipe.plugins[0] is plugin:
            problems += _value_problems(recipe)
    return list(dict.fromkeys(problems))


def _hook_problems(plugin: Plugin) -> Iterator[str]:
    """Mistakes that pluggy silently ignores."""
    for hook, function in vars(hookspecs).items():
        if not hasattr(function, "toolkit_spec"):
            continue
        own = getattr(plugin.module, hook, None)
        is_helper = getattr(own, "__module__", None) != getattr(plugin.module, "__name__", None)
        if inspect.isfunction(own) and not is_helper and not hasattr(own, "toolkit_impl"):
            yield f"{hook} is never called. Mark it with @hookimpl."
        for impl in getattr(Hooks({plugin.name: plugin.module}).call, hook).get_hookimpls():
            for argument in {*impl.kwargnames} & {*inspect.signature(function).parameters}:
                yield f"{hook} is never given {argument}. Remove that argument's default."


def _value_problems(recipe: InstalledRecipe) -> Iterator[str]:
    left_to_the_user = [resolve.missing(name) for name in recipe.settings.model_fields]
    for profile in (None, *recipe.profiles):
        try:
            findings = resolve.resolve(recipe.settings, recipe.layers(profile)).findings
        except UserError as error:
            findings = error.findings
        for finding in findings:
            if finding not in left_to_the_user:
                yield f"{recipe.name}: {finding.message} {finding.fix}"
