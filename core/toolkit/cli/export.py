"""`toolkit export`."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from toolkit import files
from toolkit.cli.output import short_path, terminal
from toolkit.export import Export
from toolkit.findings import UserError, bad_path
from toolkit.probe import run_probe
from toolkit.trained.card import write_card
from toolkit.trained.saved import Opened, open_saved, refuse_if_damaged

_FOR_MEGATRON = "Of the megatron format."
_WHOLE_MODEL = ("config.json", "tokenizer*", "model*.safetensors")
_TORCH_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "q8_0": "float32"}


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a checkpoint, or a model's folder.")
    ],
    format: Annotated[
        Literal["hf", "merged", "megatron", "gguf"], typer.Option(help="What to write.")
    ],
    output: Annotated[str, typer.Option(metavar="PATH", help="A new folder, or gguf's new file.")],
    tensor_model_parallel_size: Annotated[int, typer.Option(min=1, help=_FOR_MEGATRON)] = 1,
    pipeline_model_parallel_size: Annotated[int, typer.Option(min=1, help=_FOR_MEGATRON)] = 1,
    dtype: Annotated[
        Literal["bf16", "fp16", "fp32", "q8_0"] | None,
        typer.Option(help="Default: the weights' own. q8_0 is for gguf."),
    ] = None,
) -> None:
    """Hand a model to other tools: transformers and its servers, llama.cpp, or Megatron."""
    source, target = files.user_path(run).absolute(), files.user_path(output).resolve()
    layout = tensor_model_parallel_size, pipeline_model_parallel_size
    opened = open_saved(run, newest=format in ("merged", "gguf"))
    if format == "gguf" and target.exists():
        raise UserError(f"--output {output} exists.", "Name a new file, such as model.gguf.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--output {output} exists, and is not an empty folder.", "Name a new one.")
    if format != "megatron" and layout != (1, 1):
        raise UserError(f"--format {format} has no parallel layout.", "Drop the sizes.")
    if dtype and format != "gguf" and (format == "megatron" or dtype == "q8_0"):
        raise UserError(f"--format {format} does not take --dtype {dtype}.", "Drop the flag.")
    origin = ""
    if opened.saved.is_checkpoint:
        origin = f", from the checkpoint of step {opened.saved.step:,}"
        refuse_if_damaged(opened.saved.path)
    partial, say = files.partial_path(target), terminal(stderr=True).print
    asked = Export(
        source, format, partial, *layout, opened.saved, dtype and _TORCH_NAMES[dtype], say
    )
    try:
        partial.mkdir(parents=True)
        if format == "gguf":
            _write_gguf(opened, asked, dtype, target)
        else:
            _write_folder(opened, asked)
            files.publish_folder(partial, target)
    except OSError as error:
        if error.filename and Path(error.filename).is_relative_to(opened.saved.path):
            raise UserError.of([bad_path(error)]) from None
        message = f"Cannot write {output}: {error.strerror}."
        raise UserError(message, "Free some space, or choose another --output.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    terminal().print(f"Wrote {short_path(target)}{origin}")


def _write_folder(opened: Opened, export: Export) -> None:
    _ask_plugins(opened, export, export.format)
    if export.dtype:
        run_probe("toolkit.formats.casting:cast", str(export.folder), export.dtype)
    if export.format == "merged":
        write_card(opened.saved, export.folder)


def _write_gguf(opened: Opened, export: Export, dtype: str | None, target: Path) -> None:
    """From the merged model, which is made beside `target` if the source is not one already."""
    model, written = opened.saved.path, export.folder / "model.gguf"
    if not all(any(model.glob(name)) for name in _WHOLE_MODEL):
        _ask_plugins(opened, replace(export, format="merged"), "gguf")
        model = export.folder
    run_probe("toolkit.formats.gguf_file:convert", str(model), str(written), target.stem, dtype)
    files.sync(written)
    written.rename(target)


def _ask_plugins(opened: Opened, export: Export, format: str) -> None:
    if opened.call("export_model", export=export):
        return
    if run := opened.saved.run:
        message = f"The recipe {run.recipe} does not export its model as {format}."
        fix = "Try another --format. A run that has completed has its model in final/."
        raise UserError(message, fix)
    message = f"{export.source} holds no model that a plugin exports as {format}."
    raise UserError(message, "Give a run, a checkpoint, or a Hugging Face or Megatron folder.")
