"""Writes a saved model in another format. The output appears whole or not at all."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from toolkit.plugins.registry import Registry
from toolkit.saved.model import Export, SavedModel
from toolkit.saved.model_card import write_card
from toolkit.saved.opening import Opened, find_saved, open_saved, refuse_if_damaged
from toolkit.support import files
from toolkit.support.findings import UserError, bad_path, did_you_mean
from toolkit.support.probe import run_probe

_WHOLE_MODEL = ("config.json", "tokenizer*", "model*.safetensors")
_TORCH_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "q8_0": "float32"}
_FORMATS = ("hf", "merged", "gguf")
_YIELDING = ("adapter", "ollama")  # A plugin may have had these names before core did.
_MODELFILE = "Modelfile"
_CONVERT = "toolkit.saved.gguf.writer:convert"


def export_saved(
    run: str,
    format: str,
    output: str,
    layout: tuple[int, int],
    dtype: str | None,
    say: Callable[[str], None],
) -> SavedModel:
    """Returns the saved model that was exported."""
    target = files.local_path(output).resolve()
    added = [name for plugin in Registry.discover().usable for name in plugin.export_formats]
    if format not in (known := [*dict.fromkeys([*_FORMATS, *_YIELDING, *added])]):
        fix = did_you_mean(format, known, f"Choose from {', '.join(known)}.")
        raise UserError(f"There is no --format {format}.", fix)
    own = format if format in _FORMATS or format not in added else None
    opened = open_saved(run, newest=own not in ("hf", None))
    _refuse_if_taken(target, format)
    if own and layout != (1, 1):
        raise UserError(f"--format {format} has no parallel layout.", "Drop the sizes.")
    if (dtype == "q8_0" and own not in ("gguf", "ollama")) or (dtype and own == "adapter"):
        raise UserError(f"--format {format} does not take --dtype {dtype}.", "Drop the flag.")
    if opened.saved.is_checkpoint:
        refuse_if_damaged(opened.saved.path)
    partial = files.partial_path(target)
    asked = Export(
        find_saved(run), format, partial, *layout, opened.saved, dtype and _TORCH_NAMES[dtype], say
    )
    try:
        partial.mkdir(parents=True)
        if format == "gguf":
            _write_gguf(opened, asked, dtype, target)
        else:
            if own == "ollama":
                _write_for_ollama(opened, asked, dtype, target.name)
            else:
                _write_folder(opened, asked, has_card=own in ("merged", "adapter"))
            _refuse_if_taken(target, format)  # Something may have appeared meanwhile.
            files.publish_folder(partial, target)
    except OSError as error:
        if error.filename and Path(error.filename).is_relative_to(opened.saved.path):
            raise UserError.of([bad_path(error)]) from None
        message = f"Cannot write {output}: {error.strerror}."
        raise UserError(message, "Free some space, or choose another --output.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return opened.saved


def _refuse_if_taken(target: Path, format: str) -> None:
    if format == "gguf" and target.exists():
        raise UserError(f"--output {target} exists.", "Name a new file, such as model.gguf.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--output {target} exists, and is not an empty folder.", "Name a new one.")


def _write_folder(opened: Opened, export: Export, has_card: bool) -> None:
    _ask_plugins(opened, export, export.format)
    if export.dtype and export.format in _FORMATS:
        run_probe("toolkit.saved.casting:cast", str(export.folder), export.dtype)
    if has_card:
        write_card(opened.saved, export.folder)


def _write_gguf(opened: Opened, export: Export, dtype: str | None, target: Path) -> None:
    model, written = _whole_model(opened, export), export.folder / "model.gguf"
    for remark in run_probe(_CONVERT, str(model), str(written), target.stem, dtype):
        export.say(remark)
    files.sync(written)
    _refuse_if_taken(target, "gguf")
    written.rename(target)


def _write_for_ollama(opened: Opened, export: Export, dtype: str | None, name: str) -> None:
    """The Modelfile comes first, so that a template is refused before the slow conversion."""
    folder = export.folder
    opened.call("export_model", export=export)
    with TemporaryDirectory(dir=folder) as scratch:
        model = _whole_model(opened, replace(export, folder=Path(scratch)))
        if not (folder / _MODELFILE).exists():
            registry = Registry.discover()
            merged = Opened(SavedModel(model), [*map(registry.hooks_for, registry.recipes)], model)
            _ask_plugins(merged, replace(export, source=model, saved=merged.saved), "ollama")
        for remark in run_probe(
            _CONVERT, str(model), str(folder / "model.gguf"), name, dtype, True
        ):
            export.say(remark)


def _whole_model(opened: Opened, export: Export) -> Path:
    """The source if it is a merged model already. Otherwise it is merged into `export.folder`."""
    if all(any(opened.saved.path.glob(name)) for name in _WHOLE_MODEL):
        return opened.saved.path
    _ask_plugins(opened, replace(export, format="merged"), export.format)
    return export.folder


def _ask_plugins(opened: Opened, export: Export, format: str) -> None:
    if opened.call("export_model", export=export):
        return
    if run := opened.saved.run:
        message = f"The recipe {run.recipe} does not export its model as {format}."
        fix = "Try another --format. A run that has completed has its model in final/."
        raise UserError(message, fix)
    message = f"{export.source} holds no model that a plugin exports as {format}."
    raise UserError(message, "Give a run, a checkpoint, or a Hugging Face or Megatron folder.")
