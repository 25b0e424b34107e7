"""What `--load` and `--tokenizer-name-or-path` name: folders of weights, and hub repositories."""

import json
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from toolkit import Run, RunFolder, UserError
from toolkit.data import ModelSource, Tokenizer, user_path
from toolkit_megatron.settings import PretrainSettings
from toolkit_megatron.weights.conversion import Layout, convert
from toolkit_megatron.weights.folder import WeightsFolder, config_values
from toolkit_megatron.weights.hugging_face import INDEX
from toolkit_megatron.weights.megatron import TRACKER, Iteration

T = TypeVar("T")

_GIVE = "Give a Hugging Face or MindSpeed folder, a run, a checkpoint, or a hub name."


def _once(fetch: Callable[[str], T]) -> Callable[[str], T]:
    """Caches `fetch`, including its `UserError`: several hooks call it, and it takes seconds."""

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


def local_source(name: str) -> WeightsFolder | None:
    """None for a hub name."""
    if (folder := _named(name).local_folder()) is None:
        return None
    if source := WeightsFolder.find(folder):
        return source
    message = f"--load {name} holds no checkpoint: no config.json, and no {TRACKER}."
    raise UserError(message, f"{_GIVE} To start from random weights, drop --load.", code="load")


def find_tokenizer(name: str) -> str | None:
    source = local_source(name)
    if source is None or source.tokenizer == user_path(name).absolute():
        return name
    return str(source.tokenizer) if source.tokenizer else None


def read_architecture(name: str) -> dict[str, Any]:
    source = local_source(name)
    return source.architecture() if source else config_values(_hub_config(name), name)


def stop_tokens(name: str) -> list[int]:
    """An instruction-tuned model ends its text with more tokens than its tokenizer's EOS."""
    source = local_source(name)
    config = source.home / "config.json" if source else _hub_config(name)
    ids = json.loads(config.read_bytes()).get("eos_token_id") if config.is_file() else None
    return ids if isinstance(ids, list) else []


def fetch_source(name: str) -> WeightsFolder:
    """The weights folder for `name`, downloaded from the hub if need be."""
    return local_source(name) or WeightsFolder(
        _named(name).download("model*.safetensors", INDEX), "hf"
    )


def hub_commit(name: str) -> str | None:
    """The commit that a hub name stands for. None for a folder."""
    return None if local_source(name) else _hub_config(name).parent.name


def converted_folder(run: Run[PretrainSettings]) -> Path:
    """Where converted `--load` weights go, if the engine needs them. Each node has its own."""
    folder = RunFolder(run.folder).prepared / f"weights-{run.settings.node_rank}"
    # What an earlier launch converted may be this one's source, which must stay.
    is_source = user_path(run.settings.load or "").resolve().is_relative_to(folder.resolve())
    return folder.with_name(f"{folder.name}-again") if is_source else folder


def prepare_weights(run: Run[PretrainSettings], layout: Layout) -> Path:
    """A folder with `--load`'s weights, in the layout that the engine reads."""
    assert run.settings.load
    source = fetch_source(run.settings.load)
    if is_in_layout(source, layout):
        return source.folder
    folder = converted_folder(run)
    new = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(new, ignore_errors=True)
    convert(source, run.settings, new, layout)
    shutil.rmtree(folder, ignore_errors=True)
    return new.rename(folder)


def is_in_layout(source: WeightsFolder, layout: Layout) -> bool:
    if source.kind != "megatron" or layout is None:
        return source.kind == "hf" and layout is None
    saved = Iteration.find(source.folder)
    return source.folder == source.home and (saved.tensor, saved.pipeline) == layout


@_once
def _hub_config(name: str) -> Path:
    return _named(name).download_file("config.json")


def _named(name: str) -> ModelSource:
    return ModelSource("--load", name, _GIVE, code="load")
