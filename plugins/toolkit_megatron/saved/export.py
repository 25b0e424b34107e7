"""Writes the config and tokenizer files of `final/`, and implements `toolkit export`."""

import json
from pathlib import Path

from toolkit import Export, Run, SavedModel, UserError
from toolkit.data import Tokenizer
from toolkit_megatron.settings import PretrainSettings, load_recipe
from toolkit_megatron.weights.conversion import convert, copy_companions, save_config
from toolkit_megatron.weights.folder import TOKENIZER_FOLDER, WeightsFolder


def write_model_files(run: Run[PretrainSettings], folder: Path, dtype: str = "float32") -> None:
    """`dtype` defaults to fp32, the master weights': bf16 would lose a short run's updates."""
    if run.prepared["has_tokenizer"]:
        Tokenizer.read(run.folder / TOKENIZER_FOLDER).save(folder)
    stops, std = run.prepared.get("stop_tokens") or (), run.settings.init_method_std
    save_config(run.settings, folder, stops, initializer_range=std, dtype=dtype)


def pretrained_source(saved: SavedModel) -> WeightsFolder | None:
    """The weights, or None for a non-Gemma2 or chat model outside a run: other plugins' job."""
    source = WeightsFolder.find(saved.path)
    if source and source.kind == "hf" and not saved.run:
        is_gemma2 = b'"gemma2"' in (saved.path / "config.json").read_bytes()
        return source if is_gemma2 and not any(saved.path.glob("chat_template.*")) else None
    return source


def export_weights(export: Export) -> bool | None:
    """With no adapter, "merged" is the same as "hf"."""
    source = WeightsFolder.find(export.saved.path if export.saved else export.source)
    if export.format == "merged" and export.saved:
        source = pretrained_source(export.saved)
    if source is None or export.format not in ("hf", "merged", "megatron"):
        return None
    if export.format == "megatron" and export.dtype:
        raise UserError("--format megatron does not take --dtype.", "Drop the flag.")
    model = source.model(load_recipe("gemma2-9b").values)
    layout = (export.tensor_parallel, export.pipeline_parallel)
    convert(source, model, export.folder, layout if export.format == "megatron" else None)
    copy_companions(source, export.folder)
    # A multimodal model's config would promise weights that were left behind.
    config = export.folder / "config.json"
    if not config.exists() or json.loads(config.read_bytes())["model_type"] != model.family:
        save_config(model, export.folder)
    return True
