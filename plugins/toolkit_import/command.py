"""`toolkit import`. Every `toolkit` command loads this module, so it imports its readers late."""

import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from toolkit import UserError, atomic_file

if TYPE_CHECKING:
    from toolkit_import.result import Imported

_YAML = (".yaml", ".yml")


def import_file(
    file: Annotated[
        str, typer.Argument(help="A bash script, or an Axolotl or LLaMA-Factory YAML.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="RECIPE.yaml", help="Default: print the recipe."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    extends: Annotated[
        str | None,
        typer.Option(metavar="RECIPE", help="Use this recipe in place of the script's trainer."),
    ] = None,
    command: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Which of a script's training commands, from 1."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing --output.")] = False,
) -> None:
    """Turn a launcher or another trainer's config into a recipe file, without running it."""
    from toolkit.data import user_path
    from toolkit_import.recipe_file import render

    path, target = user_path(file), None if output is None else user_path(output)
    if target:
        _check_target(target, path, force)
    imported = _read(path, extends, command)
    text = render(imported, file)
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(target) as stream:
            stream.write(text.encode())
    if as_json:
        print(json.dumps(imported.as_json(), indent=2))
    elif target:
        _show(imported, target)
    else:
        print(text, end="")
        if imported.problems and not sys.stdout.isatty():
            print(
                f"Problems: {len(imported.problems)}. See the top of the recipe.", file=sys.stderr
            )


def _check_target(target: Path, source: Path, force: bool) -> None:
    if target.suffix.lower() not in _YAML or target.is_dir():
        message = f"--output {target} is not the name of a YAML file."
        raise UserError(message, "Give a name such as recipe.yaml.", code="import")
    if target.exists() and source.exists() and target.samefile(source):
        message = f"--output {target} is the file to import."
        raise UserError(message, "Choose another name.", code="import")
    if (target.exists() or target.is_symlink()) and not force:
        fix = "Choose another name, or pass --force to replace it."
        raise UserError(f"{target} exists already.", fix, code="import")


def _read(path: Path, extends: str | None, number: int | None) -> "Imported":
    if path.suffix.lower() in (*_YAML, ".json"):
        from toolkit_import import configs

        if extends or number:
            message = f"--extends and --command are for scripts, and {path} is a config."
            raise UserError(message, "Drop the flag.", code="import")
        return configs.read(path)
    from toolkit_import import recipes, scripts

    if extends not in (None, "script", *recipes.OURS):
        fix = f"Choose from script, {', '.join(recipes.OURS)}."
        raise UserError(f"A script cannot be imported to {extends}.", fix, code="import")
    return scripts.read(path, extends, number)


def _show(imported: "Imported", target: Path) -> None:
    from toolkit_import.recipe_file import sections
    from toolkit_import.result import UNRESOLVED

    print(f"Wrote {target}, which extends {imported.extends}.")
    shown = [*sections(imported)]
    if imported.unsupported:
        heading = f"Not supported. A run is refused until you delete each from `{UNRESOLVED}`"
        shown.insert(0, (heading, imported.values[UNRESOLVED]))
    for heading, items in shown:
        print(f"\n{heading}:", *(f"  - {item}" for item in items), sep="\n")
    first = "Fill in each <fill in: …>, then see" if imported.has_blanks else "See"
    print(f"\n{first} the plan with: toolkit recipe {shlex.quote(str(target))} --dry-run")
