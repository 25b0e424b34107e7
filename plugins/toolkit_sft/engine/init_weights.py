"""Copies the weights of `--init-adapter` into a new run's adapter."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader

from toolkit import UserError
from toolkit.training.torch import read_weights
from toolkit_sft.planning.init_adapter import WEIGHTS


@torch.no_grad()
def load_init_adapter(model: Any, path: Path) -> None:
    """On the meta device, this only checks that they fit.

    The model may have more than the adapter: the rows of new tokens, and modules trained whole.
    """
    if (path / WEIGHTS).is_file():
        places = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        weights = read_adapter(path)
        refuse_if_untied(model, path, weights)
    else:
        places, weights = dict(model.named_parameters()), _of_checkpoint(path)
    tables = {len(model.get_input_embeddings().weight)}
    for key, tensor in weights.items():
        place = places.get(key, torch.empty(0))
        may_grow = "trainable_tokens" in key or {*place.shape[:1]} == tables
        fits = place.shape[1:] == tensor.shape[1:] and len(place) >= len(tensor)
        if not (fits and (may_grow or place.shape == tensor.shape)):
            message = f"The adapter in {path} does not fit this run's model, at {key}."
            fix = "Give the model that it was trained on. --modules-to-save must keep the "
            fix += "adapter's whole modules, and add none that it trains in another way."
            raise UserError(message, fix, code="init-adapter")
        if not place.is_meta:
            place[: len(tensor)].copy_(tensor)
    if lacking := [key for key in places.keys() - weights.keys() if ".lora_" in key]:
        message = f"The adapter in {path} has no weights for {min(lacking)}."
        raise UserError(message, "Give the model that it was trained on.", code="init-adapter")


def refuse_if_untied(model: Any, folder: Path, weights: Collection[str]) -> None:
    """Unless told not to, peft unties whole tables. `model` would keep only one of the two."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    keys = {f"{name}.weight" for name, module in model.named_modules() if module in ends}
    if getattr(model.active_peft_config, "ensure_weight_tying", False) and keys & {*weights}:
        theirs: Any = peft.PeftConfig.from_pretrained(str(folder))
        if not theirs.ensure_weight_tying:
            message = f"The adapter in {folder} unties the head from the embedding."
            fix = "Merge it with peft, set tie_word_embeddings to false, and give that model."
            raise UserError(message, fix, code="init-adapter")


def read_adapter(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        message = f"{folder / WEIGHTS} cannot be read ({error})."
        raise UserError(message, "Copy it again.") from None


def _of_checkpoint(path: Path) -> dict[str, Tensor]:
    stored: dict[str, Any] = FileSystemReader(path).read_metadata().state_dict_metadata
    sizes = {key[len("model.") :]: t.size for key, t in stored.items() if key.startswith("model.")}
    weights = {name: torch.empty(size, device="cpu") for name, size in sizes.items()}
    read_weights(path, weights)
    return weights
