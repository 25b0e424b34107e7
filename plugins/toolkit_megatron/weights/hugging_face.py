"""Reads and writes Hugging Face's safetensors files, without the framework that bf16 needs."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from toolkit import UserError
from toolkit.data import StoredTensor, safetensors_files, write_shards
from toolkit_megatron.families.architecture import Architecture, transformers_name
from toolkit_megatron.weights.tensors import NUMBERS, Array, Number, Weights

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 4 * 10**9
_PREFIX = re.compile(r"^(model\.|language_model\.)*")  # The second is in multimodal models.


def locate_weights(folder: Path, architecture: Architecture) -> dict[str, tuple[str, str]]:
    """The file and the key of each of our weights. Every one must be there, in the right shape."""
    found: dict[str, tuple[str, str]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for path in safetensors_files(folder, code="load"):
        with safe_open(path, framework="numpy") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name = _PREFIX.sub("", key)
                found[name], shapes[name] = (str(path), key), tuple(file.get_slice(key).get_shape())
    expected = architecture.weight_shapes()
    for name, shape in expected.items():
        if shapes.get(name) != shape:
            actual = f"has shape {list(shapes[name])}" if name in shapes else "is missing"
            message = f"In {folder}, {name} {actual}; the model needs {list(shape)}."
            raise UserError(message, "The weights must match their config.json.", code="load")
    layers = tuple(f"layers.{index}." for index in range(architecture.num_layers))
    unused = (n for n in found if n.startswith(layers) and n not in expected and "rotary" not in n)
    if name := next(unused, ""):
        message = f"{folder} has {name}, which a {architecture.family} model would drop."
        raise UserError(message, "The weights must match their config.json.", code="load")
    return {name: found[name] for name in expected}


class SafetensorsWeights:
    def __init__(self, locations: Mapping[str, Sequence[str]]) -> None:
        self._locations = locations
        self._header = cache(_header)

    def number(self, name: str) -> Number:
        path, key = self._locations[name]
        kind = self._header(path)[1][key]["dtype"]
        for number in NUMBERS:
            if number.safetensors == kind:
                return number
        raise UserError(f"{path}: {key} is {kind}.", "Give weights in fp32, bf16 or fp16.")

    def read(self, name: str) -> Array:
        path, key = self._locations[name]
        start, entries = self._header(path)
        shape, offset = entries[key]["shape"], start + entries[key]["data_offsets"][0]
        # Mapped, so that a worker reads only the slice that it keeps.
        return np.asarray(np.memmap(path, self.number(name).held_as, "r", offset, tuple(shape)))


def write_safetensors(weights: Weights, architecture: Architecture, folder: Path) -> None:
    """Reads each tensor once, in `weight_shapes` order, which other ranks' all-gathers follow."""

    def stored(name: str, shape: Sequence[int]) -> StoredTensor:
        number, read = weights.number(name), partial(weights.read, name)
        width = np.dtype(number.held_as).itemsize
        return StoredTensor(transformers_name(name), number.safetensors, shape, width, read)

    write_shards(folder, starmap(stored, architecture.weight_shapes().items()), SHARD_BYTES)


def _header(path: str) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry."""
    with Path(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))
