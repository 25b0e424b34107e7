"""Converts a torch-engine checkpoint's weights. The driver runs this in a subprocess."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from toolkit import UserError
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.weights.conversion import Layout, write
from toolkit_megatron.weights.tensors import NUMBERS, Array, Number


class _CheckpointWeights:
    def __init__(self, folder: str, model: Architecture) -> None:
        self._folder, self._shapes = folder, model.weight_shapes()

    def number(self, name: str) -> Number:
        return NUMBERS[0]  # Checkpoints hold the fp32 master weights.

    def read(self, name: str) -> Array:
        tensor = torch.empty(self._shapes[name])
        try:
            dcp.load({"model": {name: tensor}}, checkpoint_id=self._folder, no_dist=True)
        except dcp.CheckpointException as error:  # Not an Exception.
            reason = next(iter(error.failures.values()))[0]
            message = f"{self._folder} is damaged: {name} cannot be read ({reason})."
            raise UserError(message, "Use another checkpoint.", code="load") from None
        return tensor.numpy().view(self.number(name).held_as)


def convert(source: str, values: dict[str, Any], folder: str, layout: Layout) -> None:
    model = Architecture(**values)
    write(_CheckpointWeights(source, model), model, Path(folder), layout)
