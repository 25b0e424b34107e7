"""`toolkit new-plugin NAME`: a working plugin package, from the files in `scaffold/`."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from toolkit.cli.output import show_rows, terminal
from toolkit.plugins.registry import CORE, Registry
from toolkit.support import files
from toolkit.support.findings import UserError

_SCAFFOLD = Path(__file__).with_name("scaffold")
_TARGETS = {
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "init.py.in": "src/$package/__init__.py",
    "plugin.py.in": "src/$package/plugin.py",
    "task.py.in": "src/$package/task.py",
    "test_plugin.py.in": "tests/test_plugin.py",
}


def new_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the folder and the recipe.")],
) -> None:
    """Write a plugin package in ./NAME, with a small recipe and its tests."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        fix = "Start with a letter, and use letters, digits, - and _, as in my-recipe."
        raise UserError(f"{name!r} cannot name a plugin.", fix)
    # With the prefix, no name shadows another library, or replaces it when pip installs this one.
    package = "toolkit_" + name.lower().replace("-", "_")
    words = {"name": name, "package": package, "distribution": package.replace("_", "-")}
    target = Path(name)
    if target.is_symlink() or (target.exists() and (target.is_file() or any(target.iterdir()))):
        raise UserError(f"./{name} exists, and is not an empty folder.", "Choose another name.")
    _refuse_if_installed(name, package)

    partial = files.partial_path(target)
    try:
        for source, place in _TARGETS.items():
            path = partial / Template(place).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = (_SCAFFOLD / source).read_text(encoding="utf-8")
            path.write_text(Template(text).substitute(words), encoding="utf-8")
        files.publish_folder(partial, target)
    except OSError as error:
        message = f"Cannot write ./{name}: {error.strerror}."
        raise UserError(message, "Run this in a folder that you can write to.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    rows = [
        ("Wrote", f"./{name}, with its recipe in src/{package}"),
        ("Install", f"pip install --editable './{name}[test]'"),
        ("Train", f"toolkit recipe {name} --nproc 2"),
        ("Test", f"pytest {name}"),
    ]
    show_rows(terminal(), rows)


def _refuse_if_installed(name: str, package: str) -> None:
    registry = Registry.discover()
    taken = {CORE, *(plugin.name for plugin in registry.plugins)}
    taken |= {recipe.lineage[0].name for recipe in registry.recipes}
    if name in taken or find_spec(package):
        message = f"{name} is the name of a plugin, a recipe or a package that is installed."
        raise UserError(message, "Choose another name, or uninstall that one.")
