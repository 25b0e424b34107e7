"""Identifies a saved fine-tune (adapter or full model), and finds its base model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit import SavedModel, UserError
from toolkit.data import user_path
from toolkit_sft.planning.base_model import commit_of, digest, fetch_weights
from toolkit_sft.settings import SftSettings

ADAPTER_CONFIG = "adapter_config.json"
ADOPTED = "adopted_model"  # A key of `prepared`, in a run that `adopt` made up.
LAST_CHECKPOINT = "last_checkpoint"  # A key of `prepared`, in an evaluation. It may be None.


def is_fine_tune(saved: SavedModel) -> bool:
    """Outside a run, any adapter or Hugging Face model counts."""
    if saved.run:
        return True
    config = saved.path / "config.json"
    return is_adapter(saved) or (config.is_file() and b'"architectures"' in config.read_bytes())


def is_adapter(saved: SavedModel) -> bool:
    if saved.is_checkpoint and saved.run:
        return saved.run.settings.lora_r > 0
    return (saved.path / ADAPTER_CONFIG).is_file()


def is_adopted(saved: SavedModel) -> bool:
    return bool(saved.run and saved.run.prepared.get(ADOPTED))


def base_name(saved: SavedModel) -> str:
    if saved.run:
        return saved.run.settings.model_name
    path = saved.path / ADAPTER_CONFIG
    try:
        config = json.loads(path.read_bytes())
        name, revision = str(config["base_model_name_or_path"]), config.get("revision")
        return f"{name}@{revision}" if revision and not user_path(name).is_dir() else name
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}).", "Copy it again.") from None


def base_folder(saved: SavedModel) -> Path:
    """The base model's folder. Raises `UserError` if it is not what the run was trained on."""
    if not saved.run:
        return _find_base(saved, {})
    then = (saved.run.resume and saved.run.resume.prepared) or saved.run.prepared
    folder = _find_base(saved, then)
    known = then.get("input_digests", {}).get("model_name")
    if known and known != digest(folder):
        message = f"The base model {base_name(saved)} has changed since this run trained on it."
        raise UserError(message, f"Put back the weights and config.json at {folder}.", code="model")
    return folder


def _find_base(saved: SavedModel, prepared: Mapping[str, Any]) -> Path:
    """The folder that the run read if it still exists, or else by name and commit."""
    name = base_name(saved)
    read = prepared.get("weights")
    if read and Path(read, "config.json").is_file():
        return Path(read)
    # What was a folder is not looked for on the hub, where a stranger may have that name.
    was_folder = Path(read).name == Path(name).name if read else name.startswith("/")
    if was_folder and not user_path(name).is_dir():
        message = f"The base model is no longer at {read or name}."
        raise UserError(message, f"Put it, or a link to it, at {user_path(name).absolute()}.")
    commit = read and commit_of(read)
    return fetch_weights(f"{name.partition('@')[0]}@{commit}" if commit else name)


def on_one_worker(settings: SftSettings, **changes: Any) -> SftSettings:
    values = {**settings.model_dump(), "fsdp": False, "gradient_checkpointing": False, **changes}
    if values["device"] == "cpu" and values["attn_implementation"] != "eager":
        values["attn_implementation"] = "sdpa"  # The same maths as the kernels of a GPU.
    return settings.model_copy(update=values)
