"""safetensors files, a tensor at a time.

The library's numpy side cannot read bf16, and writes a file only from all of its tensors at once.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit import UserError

Floats = NDArray[np.float32]

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def read(path: Path, key: str, region: tuple[slice, ...]) -> Floats:
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]
        start = file.tell() + entry["data_offsets"][0]
    if entry["dtype"] not in _DTYPES:
        raise UserError(
            f"In {path}, {key} is {entry['dtype']}.",
            "Give --load weights in fp32, bf16 or fp16, not quantized ones.",
            code="load",
        )
    values = np.memmap(path, _DTYPES[entry["dtype"]], "r", start, tuple(entry["shape"]))[region]
    if entry["dtype"] == "BF16":  # The upper half of an fp32.
        return (np.array(values, np.uint32) << 16).view(np.float32)
    return np.array(values, np.float32)


def write(path: Path, shapes: Mapping[str, Sequence[int]], tensors: Iterable[Floats]) -> None:
    """`tensors` are in the order of `shapes`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[key] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # So that the numbers are aligned.
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for (key, shape), tensor in zip(shapes.items(), tensors, strict=True):
            assert tensor.shape == tuple(shape), key
            file.write(np.ascontiguousarray(tensor, "<f4").data)
