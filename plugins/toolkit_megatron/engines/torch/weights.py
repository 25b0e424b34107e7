"""Initializes or loads a sharded model's weights. Each rank produces only its own shard."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Region = tuple[slice, ...]
# Given a weight's name, its whole shape and a region of it: the values in that region.
Values = Callable[[str, Sequence[int], Region], Tensor]

_BLOCK_ROWS = 128


@torch.no_grad()
def fill(model: nn.Module, source: Values) -> None:
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor):
            whole = tuple(slice(0, size) for size in parameter.shape)
            parameter.copy_(source(name, parameter.shape, whole))
            continue
        # How a DTensor tells Distributed Checkpoint where its local part lies.
        (chunk,) = parameter.__create_chunk_list__()
        region = tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))
        if parameter.to_local().numel():
            parameter.to_local().copy_(source(name, parameter.shape, region))


def random_weights(seed: int, std: float, norm_offset: bool) -> Values:
    """Each block of rows has its own seed, so the values do not depend on the sharding."""

    def draw(name: str, shape: Sequence[int], region: Region) -> Tensor:
        rows = region[0]
        if len(shape) == 1:  # A bias starts at 0, and a norm at a gain of 1.
            is_gain = name.endswith("norm.weight") and not norm_offset
            return torch.full((rows.stop - rows.start,), float(is_gain))
        blocks = []
        for block in range(rows.start // _BLOCK_ROWS, -(-rows.stop // _BLOCK_ROWS)):
            digest = hashlib.sha256(f"{seed}/{name}/{block}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
            blocks.append(
                torch.randn(_BLOCK_ROWS, shape[1], generator=generator)[:, region[1]] * std
            )
        skipped = rows.start % _BLOCK_ROWS
        return torch.cat(blocks)[skipped : skipped + rows.stop - rows.start]

    return draw


def stored_weights(locations: Mapping[str, Sequence[str]]) -> Values:
    """`locations` gives each weight's safetensors file and its key there."""

    def read(name: str, shape: Sequence[int], region: Region) -> Tensor:
        path, key = locations[name]
        with safe_open(path, framework="pt") as file:
            return file.get_slice(key)[region]

    return read
