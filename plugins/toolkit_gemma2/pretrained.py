"""What `--load` and `--tokenizer-name-or-path` name: Hugging Face folders and hub repositories."""

import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from toolkit import UserError
from toolkit.data import Tokenizer, user_path
from toolkit_gemma2.architecture import Architecture, values_from_config

T = TypeVar("T")

_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_GIVE = "Give a folder with config.json and .safetensors files, or a hub name."


def _once(fetch: Callable[[str], T]) -> Callable[[str], T]:
    """Several hooks ask, and each answer takes seconds, so a refusal is remembered too."""

    @cache
    def outcome(name: str) -> T | UserError:
        try:
            return fetch(name)
        except UserError as error:
            return error

    def remembered(name: str) -> T:
        if isinstance(result := outcome(name), UserError):
            raise result
        return result

    return remembered


load_tokenizer = _once(Tokenizer.load)


def local_folder(name: str) -> Path | None:
    """None for a hub name. A mistyped path is an error here, and is not sent to the hub."""
    path = user_path(name)
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1 or " " in name:
        problem = "is not a folder" if path.exists() else "does not exist"
        raise UserError(f"--load {name} {problem}.", _GIVE, code="load")
    return None


def has_tokenizer(name: str) -> bool:
    folder = local_folder(name)
    return folder is None or any((folder / file).exists() for file in _TOKENIZER_FILES)


def read_architecture(name: str) -> dict[str, Any]:
    folder = local_folder(name)
    path = folder / "config.json" if folder else _hub_config(name)
    if folder and not path.exists():
        fix = _GIVE
        if (folder / "final").is_dir():
            fix = f"This is a run folder; its model is {folder / 'final'}."
        elif (folder / "checkpoint.json").exists() or (folder / "checkpoints").is_dir():
            fix = "To go on with a run, use --resume-from-checkpoint."
        raise UserError(f"--load {name} has no config.json.", fix, code="load")
    try:
        return values_from_config(json.loads(path.read_bytes()))
    except (ValueError, OSError, AttributeError) as error:
        reason = " ".join(str(error).split()[:30])
        message = (
            f"--load {name}: config.json is not that of a Gemma2 model we can train: {reason}."
        )
        raise UserError(message, "Load a Gemma2 model, or drop --load.", code="load") from None


def fetch_weights(name: str) -> Path:
    """The folder that holds the weights, downloaded if need be."""
    from huggingface_hub import snapshot_download

    patterns = ["model*.safetensors", _INDEX]
    folder = local_folder(name)
    return folder or _from_hub(name, lambda: snapshot_download(name, allow_patterns=patterns))


def locate_weights(folder: Path, architecture: Architecture) -> dict[str, tuple[str, str]]:
    """The file and the key of each of our weights. Every one must be there, in the right shape."""
    found: dict[str, tuple[str, str]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    path = folder / _INDEX
    try:
        names = {"model.safetensors"}
        if path.exists() and not (folder / "model.safetensors").exists():
            names = set(json.loads(path.read_bytes())["weight_map"].values())
        for path in sorted(folder.absolute() / name for name in names):
            with safe_open(path, framework="numpy") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    found[key.removeprefix("model.")] = (str(path), key)
                    shapes[key.removeprefix("model.")] = tuple(file.get_slice(key).get_shape())
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        problem = f"is damaged ({error})" if path.exists() else "is missing"
        fix = "Download it again. Weights in .bin files must be saved again as safetensors."
        raise UserError(f"--load: {path} {problem}.", fix, code="load") from None
    expected = architecture.weight_shapes()
    for name, shape in expected.items():
        if shapes.get(name) != shape:
            actual = f"has shape {list(shapes[name])}" if name in shapes else "is missing"
            message = f"--load: in {folder}, {name} {actual}; the model needs {list(shape)}."
            raise UserError(message, "The weights must match their config.json.", code="load")
    return {name: found[name] for name in expected}


@_once
def _hub_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return _from_hub(name, lambda: hf_hub_download(name, "config.json"))


def _from_hub(name: str, download: Callable[[], Any]) -> Path:
    try:
        return Path(download())
    except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
        reason = str(error).strip().partition("\n")[0]
        fix = "Check the name. A gated model, such as Gemma, needs its licence accepted"
        fix += " by the owner of HF_TOKEN." if os.environ.get("HF_TOKEN") else " and HF_TOKEN set."
        message = f"--load {name} is not a folder, and the hub did not give it: {reason}"
        raise UserError(message, fix, code="load") from None
