"""From any kind of folder to Hugging Face's layout or MindSpeed's."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from toolkit import run_probe
from toolkit.data import Tokenizer
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.families.config import family_named, write_config
from toolkit_megatron.weights.folder import WeightsFolder
from toolkit_megatron.weights.hugging_face import write_safetensors
from toolkit_megatron.weights.megatron import write_megatron
from toolkit_megatron.weights.tensors import Weights

Layout = tuple[int, int] | None  # Megatron's tensor and pipeline sizes, or None for Hugging Face.

_COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "generation_config.json", "config.json"),
)


def convert(source: WeightsFolder, model: Architecture, folder: Path, layout: Layout) -> None:
    """Converts only the weights; see `copy_companions` for the other files."""
    folder.mkdir(parents=True, exist_ok=True)
    if source.kind == "torch":
        values = model.model_dump(include={*Architecture.model_fields})
        converter = "toolkit_megatron.engines.torch.checkpoint:convert"
        run_probe(converter, str(source.folder), values, str(folder), layout)
    else:
        write(source.open(model), model, folder, layout)


def write(weights: Weights, model: Architecture, folder: Path, layout: Layout) -> None:
    if layout:
        write_megatron(weights, model, folder, *layout)
    else:
        write_safetensors(weights, model, folder)


def copy_companions(source: WeightsFolder, folder: Path) -> None:
    """Copies the config and tokenizer, even to a Megatron folder, so it can be converted back."""
    for place in filter(None, (source.tokenizer, source.home)):
        for path in (path for pattern in _COMPANIONS for path in place.glob(pattern)):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)


def save_config(
    model: Architecture, folder: Path, stops: Sequence[int] = (), **more: object
) -> None:
    """Special token ids come from the tokenizer in `folder`, or else are the family's defaults."""
    usual = family_named(model.family).defaults
    ids = {role: usual.get(f"{role}_token_id") for role in ("pad", "eos", "bos")}
    if (folder / "tokenizer.json").is_file() and (folder / "tokenizer_config.json").is_file():
        names = ("tokenizer.json", "tokenizer_config.json")
        tokenizer = Tokenizer({name: (folder / name).read_text("utf-8") for name in names})
        ids = {role: tokenizer.special_id(role) for role in ids}
    if ids["eos"] in stops:  # Else the run had another tokenizer than the model that it loaded.
        ids["eos"] = stops
    special = {f"{role}_token_id": token for role, token in ids.items()}
    config = {**write_config(model), **special, **more}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "generation_config.json").write_text(json.dumps(special, indent=2) + "\n")
