"""Training state on Distributed Checkpoint, and final weights as safetensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

SHARD_BYTES = 4 * 10**9


def save_state(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    dcp.save(_state(model, optimizer), checkpoint_id=folder)


def load_state(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = _state(model, optimizer)
    # A parameter that has never had a gradient has no optimizer state in the checkpoint.
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    saved = {key.rpartition(".")[0] for key in keys}
    for name, parameter in model.named_parameters():
        if f"optimizer.{name}" not in saved:
            state["optimizer"].pop(name, None)
            optimizer.state.pop(parameter, None)
    dcp.load(state, checkpoint_id=folder)


def _state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The live tensors, by parameter name, so that they load in place under any layout.

    Hyperparameters are left out: they always come from the settings.
    """
    by_name = get_optimizer_state_dict(model, optimizer)["state"]
    return {"model": model.state_dict(), "optimizer": by_name}


def write_safetensors(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES
) -> None:
    """Hugging Face's file layout, holding one shard in memory at a time."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f"shard-{len(shards)}", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > shard_bytes:
            flush()
        held[name] = tensor.detach().to("cpu", copy=True).contiguous()
        total += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        part = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = (folder / f"shard-{number}").rename(folder / f"model{part}.safetensors")
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for the owner alone.
        weight_map.update(dict.fromkeys(names, path.name))
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
