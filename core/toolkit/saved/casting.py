"""Casts saved weights to another dtype."""

import json
import shutil
from pathlib import Path

import torch
from torch import Tensor

from toolkit.support.findings import UserError
from toolkit.training.torch.storage import write_safetensors
from toolkit.training.torch.weights import read_safetensors


def narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = tensor.to(dtype)
    if dtype == torch.float16 and result.isinf().sum() > tensor.isinf().sum():
        raise UserError(f"{name} has values too large for fp16.", "Use --dtype bf16.")
    return result


def cast(place: str, dtype_name: str) -> None:
    """Cast every floating-point tensor in the folder to this dtype, in place."""
    folder, dtype = Path(place), getattr(torch, dtype_name)
    if any(t.is_floating_point() and t.dtype != dtype for _, t in read_safetensors(folder)):
        (old := folder / ".uncast").mkdir()
        for path in list(folder.glob("model*.safetensors*")):
            path.rename(old / path.name)
        write_safetensors(
            folder,
            (
                (name, narrowed(name, tensor, dtype) if tensor.is_floating_point() else tensor)
                for name, tensor in read_safetensors(old)
            ),
        )
        shutil.rmtree(old)
    config = json.loads((folder / "config.json").read_bytes())
    config["dtype"] = dtype_name
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: dtype_name for key in ("dtype", "torch_dtype") if key in part})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
