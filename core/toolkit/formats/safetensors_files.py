"""A model's safetensors files, a tensor at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from toolkit.findings import UserError
from toolkit.training.torch.storage import write_safetensors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    path = folder / _INDEX
    try:
        names = {_SINGLE}
        if path.exists() and not (folder / _SINGLE).exists():
            names = set(json.loads(path.read_bytes())["weight_map"].values())
        for path in sorted(folder / name for name in names):
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    yield key, file.get_tensor(key)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        problem = f"is damaged ({error})" if path.exists() else "is missing"
        raise UserError(f"{path} {problem}.", "Copy it again.", code="damaged") from None


def narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    result = tensor.to(dtype)
    if dtype == torch.float16 and result.isinf().sum() > tensor.isinf().sum():
        raise UserError(f"{name} has values too large for fp16.", "Use --dtype bf16.")
    return result


def cast(place: str, dtype_name: str) -> None:
    """Give every float in the folder this type, in place."""
    folder, dtype = Path(place), getattr(torch, dtype_name)
    if any(t.is_floating_point() and t.dtype != dtype for _, t in read_tensors(folder)):
        (old := folder / ".uncast").mkdir()
        for path in list(folder.glob("model*.safetensors*")):
            path.rename(old / path.name)
        write_safetensors(
            folder,
            (
                (name, narrowed(name, tensor, dtype) if tensor.is_floating_point() else tensor)
                for name, tensor in read_tensors(old)
            ),
        )
        for path in list(old.iterdir()):
            path.unlink()
        old.rmdir()
    config = json.loads((folder / "config.json").read_bytes())
    config["dtype"] = dtype_name
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: dtype_name for key in ("dtype", "torch_dtype") if key in part})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
