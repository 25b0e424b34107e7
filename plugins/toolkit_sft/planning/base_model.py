"""What `--model-name` names: a Hugging Face folder, or a repository on the hub."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from toolkit import Checkpoint, RunFolder, UserError
from toolkit.data import ModelSource, content_digest, safetensors_files

_GIVE = "Give a folder with config.json and the weights, or a hub name such as Qwen/Qwen3.5-2B."
_SMALL_FILES = ["*.json", "*.py"]


def local_folder(name: str) -> Path | None:
    """None for a hub name."""
    return _source(name).local_folder()


def location(name: str) -> str:
    """The absolute path or hub repository that transformers is given and the adapter records."""
    return _source(name).location()[0]


def revision(name: str) -> str | None:
    return _source(name).location()[1]


def newest_commit(name: str) -> str:
    return _source(name).download_file("config.json").parent.name


def commit_of(folder: str | Path) -> str | None:
    """The commit, if this folder is in the hub's cache."""
    return Path(folder).name if Path(folder).parent.name == "snapshots" else None


def digest(folder: Path) -> str:
    """Of the weights and the config. The tokenizer is in the data's fingerprint."""
    weights = sorted(folder.glob("pytorch_model*.bin"))
    if any(folder.glob("model*.safetensors")) or not weights:
        weights = safetensors_files(folder)
    return content_digest([folder / "config.json", *weights])


def context_length(name: str) -> int | None:
    """The most positions that the model has, if its config says."""
    if folder := local_folder(name):
        path = folder / "config.json"
        if not path.exists():
            raise UserError(f"--model-name {name} has no config.json.", _hint(folder), code="model")
    else:
        path = _source(name).download_file("config.json")
    try:
        config = json.loads(path.read_bytes())
        config = config.get("text_config") or config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        # These two RoPE scalings extend the context by their factor.
        stretched = rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic")
        return positions and int(positions * (rope.get("factor", 1) if stretched else 1))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        message = f"--model-name {name}: config.json cannot be read ({error})."
        raise UserError(message, "Download it again.", code="model") from None


def check_weights(folder: Path) -> None:
    only_bin = (
        any(folder.glob("pytorch_model*.bin")) and not (folder / "model.safetensors").exists()
    )
    if not only_bin:
        safetensors_files(folder)


def fetch_weights(name: str) -> Path:
    """The folder that holds the weights, downloaded if need be."""
    download = partial(_source(name).download, *_SMALL_FILES)
    folder = local_folder(name) or download("model*.safetensors")
    if not local_folder(name) and not any(folder.glob("model*.safetensors")):
        folder = download("pytorch_model*.bin")  # transformers reads these as weights only.
    check_weights(folder)
    return folder


def weights_at_hand(name: str) -> Path | None:
    """The folder with the model's safetensors, if it takes no download."""
    folder = local_folder(name) or _source(name).download_file("config.json").parent
    with suppress(UserError):
        return safetensors_files(folder)[0].parent
    return None


def _hint(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return "This is an adapter. Give it to --init-adapter, or merge it with toolkit export."
    if RunFolder(folder).has_run or Checkpoint.at(folder):
        return "To go on with a run, use --resume-from-checkpoint or --init-adapter."
    return _GIVE


def _source(name: str) -> ModelSource:
    return ModelSource("--model-name", name, _GIVE)
