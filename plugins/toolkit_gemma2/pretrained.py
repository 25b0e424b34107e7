"""What `--load` and `--tokenizer-name-or-path` name: folders of weights, and hub repositories."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from toolkit import Run, UserError
from toolkit.data import Tokenizer, user_path
from toolkit_gemma2.settings import Gemma2Settings
from toolkit_gemma2.weights.conversion import Layout, convert
from toolkit_gemma2.weights.hugging_face import INDEX
from toolkit_gemma2.weights.megatron import TRACKER, Iteration
from toolkit_gemma2.weights.source import Source, read_config

T = TypeVar("T")

_GIVE = "Give a Hugging Face or MindSpeed folder, a run, a checkpoint, or a hub name."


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


def local_source(name: str) -> Source | None:
    """None for a hub name."""
    if (folder := local_folder(name)) is None:
        return None
    if source := Source.find(folder):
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
    return source.architecture() if source else read_config(_hub_config(name))


def fetch_source(name: str) -> Source:
    """With its weights downloaded, if need be."""
    from huggingface_hub import snapshot_download

    def download() -> Any:
        return snapshot_download(name, allow_patterns=["model*.safetensors", INDEX])

    return local_source(name) or Source(_from_hub(name, download), "hf")


def converted_folder(run: Run[Gemma2Settings]) -> Path:
    """Where `--load`'s weights go if the engine cannot read them as they are. Nodes don't share."""
    return run.folder / "prepared" / f"weights-{run.settings.node_rank}"


def prepare_weights(run: Run[Gemma2Settings], layout: Layout) -> Path:
    """A folder with `--load`'s weights, in the layout that the engine reads."""
    assert run.settings.load
    source = fetch_source(run.settings.load)
    if is_in_layout(source, layout):
        return source.folder
    folder = converted_folder(run)
    # The source may be this very folder, as an earlier launch left it, or a part of it.
    new = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(new, ignore_errors=True)
    convert(source, run.settings, new, layout)
    shutil.rmtree(folder, ignore_errors=True)
    return new.rename(folder)


def is_in_layout(source: Source, layout: Layout) -> bool:
    if source.kind != "megatron" or layout is None:
        return source.kind == "hf" and layout is None
    saved = Iteration.find(source.folder)
    return source.folder == source.home and (saved.tensor, saved.pipeline) == layout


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
