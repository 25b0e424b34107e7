"""`toolkit export`."""

import shutil
from pathlib import Path
from typing import Annotated, Literal

import typer

from toolkit import files
from toolkit.cli.output import short_path, terminal
from toolkit.export import Export
from toolkit.findings import UserError
from toolkit.registry import Registry
from toolkit.runs.checkpoints import MANIFEST, read_manifest
from toolkit.runs.run import RUN_FILE, read_run_file

_FOR_MEGATRON = "Of the megatron format."


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a checkpoint, or a model's folder.")
    ],
    format: Annotated[Literal["hf", "megatron"], typer.Option(help="The layout to write.")],
    output: Annotated[str, typer.Option(metavar="PATH", help="A new folder.")],
    tensor_model_parallel_size: Annotated[int, typer.Option(min=1, help=_FOR_MEGATRON)] = 1,
    pipeline_model_parallel_size: Annotated[int, typer.Option(min=1, help=_FOR_MEGATRON)] = 1,
) -> None:
    """Hand a model to other tools, in Hugging Face's layout or Megatron's."""
    source, target = (files.user_path(path).absolute() for path in (run, output))
    layout = tensor_model_parallel_size, pipeline_model_parallel_size
    if not run or not source.is_dir():
        raise UserError(f"{run} is not a folder.", "Give a run, a checkpoint or a model's folder.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--output {output} exists, and is not an empty folder.", "Name a new one.")
    if format != "megatron" and layout != (1, 1):
        raise UserError(f"--format {format} has no parallel layout.", "Drop the sizes.")
    partial = files.partial_path(target)
    try:
        partial.mkdir(parents=True)
        _write(Export(source, format, partial, *layout))
        files.publish_folder(partial, target)
    except OSError as error:
        message = f"Cannot write {output}: {error.strerror}."
        raise UserError(message, "Free some space, or choose another --output.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    terminal().print(f"Wrote {short_path(target)}")


def _write(export: Export) -> None:
    registry, name = Registry.discover(), _recipe_of(export.source)
    for recipe in [registry.find(name)] if name else registry.recipes:
        hooks = registry.hooks_for(recipe)
        try:
            if hooks.call.export_model(export=export):
                return
        except OSError:
            raise
        except Exception as error:
            raise UserError.of(hooks.explain("export_model", error)) from None
    if name:
        message = f"{export.source} has no weights that {name} exports as {export.format}."
        raise UserError(message, "A run that has completed has its model in final/.")
    message = f"{export.source} holds no model that a plugin exports as {export.format}."
    raise UserError(message, "Give a run, a checkpoint, or a Hugging Face or Megatron folder.")


def _recipe_of(source: Path) -> str | None:
    if (source / MANIFEST).is_file():
        return read_manifest(source)["recipe"]
    for folder in (source, source.parent) if source.name == "final" else (source,):
        if (folder / RUN_FILE).is_file():
            return read_run_file(folder / RUN_FILE)["recipe"]
    return None
