"""What `--model-name` names: a Hugging Face folder, or a repository on the hub."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from toolkit import UserError
from toolkit.data import user_path

T = TypeVar("T")

_GIVE = "Give a folder with config.json and the weights, or a hub name such as Qwen/Qwen3.5-2B."
_SMALL_FILES = ["*.json", "*.py"]


def local_folder(name: str) -> Path | None:
    """None for a hub name. A mistyped path is an error here, and is not sent to the hub."""
    path = user_path(name)
    if path.is_dir():
        return path.absolute()
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1 or " " in name:
        problem = "is not a folder" if path.exists() else "does not exist"
        raise UserError(f"--model-name {name} {problem}.", _GIVE, code="model")
    return None


def location(name: str) -> str:
    """What transformers is given, and what the adapter records: the same from any folder."""
    return str(local_folder(name) or name)


def context_length(name: str) -> int | None:
    """The most positions that the model has, if its config says."""
    from huggingface_hub import hf_hub_download

    if folder := local_folder(name):
        path = folder / "config.json"
        if not path.exists():
            raise UserError(f"--model-name {name} has no config.json.", _hint(folder), code="model")
    else:
        path = Path(_from_hub(name, lambda: hf_hub_download(name, "config.json")))
    try:
        config = json.loads(path.read_bytes())
        config = config.get("text_config") or config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        # These two reach past the config's figure, by their factor.
        stretched = rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic")
        return positions and int(positions * (rope.get("factor", 1) if stretched else 1))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        message = f"--model-name {name}: config.json cannot be read ({error})."
        raise UserError(message, "Download it again.", code="model") from None


def check_weights(folder: Path) -> None:
    """That every file is there, and as long as its header says."""
    path = folder / "model.safetensors"
    if not path.exists() and any(folder.glob("pytorch_model*.bin")):
        return
    try:
        names = {path.name}
        if not path.exists() and (index := folder / "model.safetensors.index.json").exists():
            path = index
            names = set(json.loads(path.read_bytes())["weight_map"].values())
        for path in sorted(folder / name for name in names):
            with safe_open(path, framework="numpy"):
                pass
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        problem = f"is damaged ({error})" if path.exists() else "is missing"
        message = f"--model-name: {path} {problem}."
        raise UserError(message, "Download it again.", code="model") from None


def fetch_weights(name: str) -> Path:
    """The folder that holds the weights, downloaded if need be."""
    from huggingface_hub import snapshot_download

    def download(weights: str) -> Path:
        wanted: dict[str, Any] = {"allow_patterns": [*_SMALL_FILES, weights]}
        return Path(
            _from_hub(name, lambda: snapshot_download(name, ignore_patterns="*/*", **wanted))
        )

    folder = local_folder(name) or download("model*.safetensors")
    if not local_folder(name) and not any(folder.glob("model*.safetensors")):
        folder = download("pytorch_model*.bin")  # transformers reads these as weights only.
    check_weights(folder)
    return folder


def _hint(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return "This is an adapter. Name its base, or merge the two with peft first."
    if (folder / "run.json").exists() or (folder / "checkpoint.json").exists():
        return "To go on with a run, use --resume-from-checkpoint."
    return _GIVE


def _from_hub(name: str, download: Callable[[], T]) -> T:
    try:
        return download()
    except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
        reason = str(error).strip().partition("\n")[0]
        token = "by the owner of HF_TOKEN" if os.environ.get("HF_TOKEN") else "and HF_TOKEN set"
        raise UserError(
            f"--model-name {name} is not a folder, and the hub did not give it: {reason}",
            f"Check the name and the network. A gated model needs its licence accepted {token}.",
            code="model",
        ) from None
