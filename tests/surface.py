"""Prints what programs and plugins can rely on, one fact on each line. It trains the counter."""

import dataclasses
import inspect
import json
import os
import sys
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from tests.support import events, install_plugin, toolkit

MODULES = (
    *("toolkit", "toolkit.data", "toolkit.testing", "toolkit.training.torch"),
    *("toolkit.training.torch.kernels", "toolkit_script.report"),
)
# A caller may always give less, but a subclass or a hook must accept what is new here.
REQUIRED = "requires"


def arguments(name, function):
    """A position, a keyword and a default are each a fact, since each can be relied on."""
    for at, (key, given) in enumerate(inspect.signature(function).parameters.items()):
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            yield f"{name} takes any {given.kind.description}"
            continue
        if given.kind is not given.KEYWORD_ONLY:
            yield f"{name} takes {key} at {at}"
        if given.kind is not given.POSITIONAL_ONLY:
            yield f"{name} takes {key}="
        if given.default is given.empty:
            yield f"{name} {REQUIRED} {key}"


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("toolkit")]
    names = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
    for key in sorted(key for key in names if not key.startswith("_")):
        yield f"{name}.{key}"
        if inspect.isfunction(member := getattr(kind, key, None)) or inspect.ismethod(member):
            yield from arguments(f"{name}.{key}", member)
    if dataclasses.is_dataclass(kind) or "__init__" in names:
        yield from arguments(name, kind)
    for key in sorted(getattr(kind, "__abstractmethods__", ())):
        yield f"{name} {REQUIRED} the method {key}"


def names():
    for module in map(import_module, MODULES):
        for key in module.__all__:
            yield (name := f"{module.__name__}.{key}")
            if inspect.isclass(value := getattr(module, key)):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from arguments(name, value)
    for name, hook in vars(import_module("toolkit.hookspecs")).items():
        if options := getattr(hook, "toolkit_spec", None):
            yield f"hook {name}, firstresult={options['firstresult']}"
            yield from (f"hook {name} gives {key}" for key in inspect.signature(hook).parameters)


def commands(command, words):
    yield words
    for option in command.params:
        yield from (f"{words} {flag}" for flag in (*option.opts, *option.secondary_opts))
    settings = getattr(getattr(command, "installed", command), "settings", None)
    yield from (f"{words} alias {alias}" for alias in getattr(settings, "aliases", ()))
    if hasattr(command, "list_commands"):
        context = typer.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{words} {name}")


def keys(name, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(name, item)
    elif isinstance(value, dict) and not name.endswith(("env", "memory_parts", "sha256", "files")):
        for key, item in value.items():
            yield f"{name} {key}"
            yield from keys(f"{name} {key}", item)


def json_keys():
    install_plugin("site", "counter")
    env = {"PYTHONPATH": os.pathsep.join([str(Path("site").absolute()), *filter(None, sys.path)])}
    toolkit("recipe", "counter", "--output-dir", "run", "--warn-at", 1, env=env)
    for event in events("run"):
        yield from keys(f"event {event['event']}:", event)
    for file in ("run.json", "checkpoints/step-000006/checkpoint.json"):
        yield from keys(f"{Path(file).name}:", json.loads(Path("run", file).read_text()))
    plan = "recipe gemma2-9b --hardware 8xH100 --slurm"
    for line in ("list", "runs .", "status run", "eval run", plan):
        printed = toolkit(*line.split(), "--json", env=env, expect=None).stdout
        yield from keys(f"{line.split()[0]} --json:", json.loads(printed))


def surface():
    app = typer.main.get_command(import_module("toolkit.cli.app").app)
    with TemporaryDirectory() as folder, chdir(folder):
        return sorted({*names(), *commands(app, "toolkit"), *json_keys()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
