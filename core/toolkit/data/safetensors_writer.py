"""Streams sharded safetensors to disk. The safetensors library needs a whole shard in memory."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SHARD_BYTES = 4 * 10**9


class StoredTensor(NamedTuple):
    """A tensor for `write_shards`.

    Attributes:
        name: Its key in the file.
        dtype: As safetensors names it, such as "BF16".
        shape: Its sizes.
        width: The bytes of one element.
        read: Returns its values, as an array of any type. It is called once.
    """

    name: str
    dtype: str
    shape: Sequence[int]
    width: int
    read: Callable[[], NDArray[Any]]


def write_shards(
    folder: Path, tensors: Iterable[StoredTensor], shard_bytes: int = SHARD_BYTES
) -> None:
    """Write `model.safetensors`, or several files and their index, with no framework.

    Tensors are read one at a time, and those of equal `width` in the order given.
    """
    shards: list[list[str]] = []
    held: list[StoredTensor] = []
    used = total = 0
    for tensor in tensors:
        if held and used + _size(tensor) > shard_bytes:
            shards.append(_write(folder / f"shard-{len(shards)}", held))
            held, used = [], 0
        held.append(tensor)
        used, total = used + _size(tensor), total + _size(tensor)
    shards.append(_write(folder / f"shard-{len(shards)}", held))

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        part = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = (folder / f"shard-{number}").rename(folder / f"model{part}.safetensors")
        weight_map |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write(path: Path, tensors: list[StoredTensor]) -> list[str]:
    tensors = sorted(tensors, key=lambda tensor: -tensor.width)  # So that each one is aligned.
    entries, start = {}, 0
    for tensor in tensors:
        span = [start, start := start + _size(tensor)]
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            file.write(np.ascontiguousarray(tensor.read()).data)
    return list(entries)


def _size(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.width
