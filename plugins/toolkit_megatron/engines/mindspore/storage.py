"""Converts between the ranks' shards and Hugging Face's files, which hold whole tensors."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from mindspore import Tensor

from toolkit_megatron.engines.mindspore.collectives import Group
from toolkit_megatron.engines.mindspore.mesh import Mesh
from toolkit_megatron.engines.mindspore.parallel import split_axis
from toolkit_megatron.engines.mindspore.weights import Values, stored_weights
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.weights.hugging_face import locate_weights, write_safetensors
from toolkit_megatron.weights.tensors import NUMBERS, Array, Number

# Maps a weight's name to this rank's shard of that weight, or of one of its Adam moments.
Part = Callable[[str], Tensor]


def read(folder: Path, arch: Architecture) -> Values:
    return stored_weights(locate_weights(folder, arch))


def write(folder: Path, arch: Architecture, mesh: Mesh, part: Part) -> None:
    """Every worker takes part in gathering one tensor at a time, and rank 0 writes it."""
    gathered = _Gathered(part, mesh.tensor)
    if mesh.world.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        write_safetensors(gathered, arch, folder)
        return
    for name in arch.weight_shapes():  # The same order as rank 0's writer.
        gathered.on_device(name)


class _Gathered:
    def __init__(self, part: Part, group: Group) -> None:
        self._part, self._group = part, group

    def number(self, name: str) -> Number:
        return next(number for number in NUMBERS if number.name == "float32")

    def read(self, name: str) -> Array:
        stacked = self.on_device(name).asnumpy()
        return np.hstack(np.split(stacked, self._group.size)) if split_axis(name) == 1 else stacked

    def on_device(self, name: str) -> Tensor:
        """All ranks' shards, concatenated along the first axis."""
        part = self._part(name)
        return part if split_axis(name) is None else self._group.all_gather(part)
