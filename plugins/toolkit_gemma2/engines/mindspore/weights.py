"""Initial weights. A worker reads or draws only the part that it keeps."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from mindspore import Tensor

from toolkit_gemma2.architecture import Architecture
from toolkit_gemma2.engines.mindspore import storage
from toolkit_gemma2.engines.mindspore.model import Gemma2
from toolkit_gemma2.engines.mindspore.parallel import Region, region
from toolkit_gemma2.engines.mindspore.storage import Floats

# Given a weight's name, its whole shape and a region of it: the values in that region.
Source = Callable[[str, Sequence[int], Region], Floats]

_BLOCK_ROWS = 128


def fill(model: Gemma2, arch: Architecture, source: Source) -> None:
    shapes = arch.weight_shapes()
    for name, weight in model.parameters_and_names():
        part = region(name, shapes[name], model.stream.group)
        weight.set_data(Tensor(source(name, shapes[name], part)))


def random_weights(seed: int, std: float) -> Source:
    """Each block of rows has a seed of its own, so the values do not depend on the layout."""

    def draw(name: str, shape: Sequence[int], part: Region) -> Floats:
        if len(shape) == 1:
            return np.zeros(shape, np.float32)  # A norm's gain is 1 + w.
        (rows, columns), blocks = part, []
        key = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest())
        for start in range(rows.start - rows.start % _BLOCK_ROWS, rows.stop, _BLOCK_ROWS):
            generator = np.random.default_rng([key, start])
            block = generator.standard_normal((_BLOCK_ROWS, shape[1]), np.float32)
            blocks.append(block[max(0, rows.start - start) : rows.stop - start, columns] * std)
        return np.concatenate(blocks)

    return draw


def stored_weights(locations: Mapping[str, Sequence[str]]) -> Source:
    """`locations` gives each weight's safetensors file and its key there."""

    def read(name: str, shape: Sequence[int], part: Region) -> Floats:
        path, key = locations[name]
        return storage.read(Path(path), key, part)

    return read
