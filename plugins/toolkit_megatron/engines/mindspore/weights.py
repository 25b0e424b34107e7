"""Initializes or loads weights. Each rank keeps only its own shard."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from mindspore import Tensor

from toolkit_megatron.engines.mindspore.collectives import Group
from toolkit_megatron.engines.mindspore.model import Gemma2
from toolkit_megatron.engines.mindspore.parallel import Region, region
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.weights.hugging_face import SafetensorsWeights
from toolkit_megatron.weights.tensors import Array

# Given a weight's name, its whole shape and a region of it: the values in that region, in fp32.
Values = Callable[[str, Sequence[int], Region], Array]

_BLOCK_ROWS = 128


def parts(arch: Architecture, group: Group, source: Values) -> Iterator[tuple[str, Tensor]]:
    for name, shape in arch.weight_shapes().items():
        yield name, Tensor(source(name, shape, region(name, shape, group)))


def fill(model: Gemma2, arch: Architecture, source: Values) -> None:
    weights = dict(model.parameters_and_names())
    for name, values in parts(arch, model.stream.group, source):
        weights[name].set_data(values)


def random_weights(seed: int, std: float) -> Values:
    """Each block of rows has its own seed, so the values do not depend on the sharding."""

    def draw(name: str, shape: Sequence[int], part: Region) -> Array:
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


def stored_weights(locations: Mapping[str, Sequence[str]]) -> Values:
    """`locations` gives each weight's safetensors file and its key there."""
    stored = SafetensorsWeights(locations)

    def read(name: str, shape: Sequence[int], part: Region) -> Array:
        bits, kind = stored.read(name)[part], stored.number(name).name
        if kind == "bfloat16":  # The upper half of an fp32.
            return (bits.astype(np.uint32) << 16).view(np.float32)
        return bits.view(kind).astype(np.float32)

    return read
