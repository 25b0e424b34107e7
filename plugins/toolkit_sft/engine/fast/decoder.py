"""A transformers decoder, run through `Block`. Its own forward pass still works as it did."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from toolkit_sft.engine.fast.block import Block
from toolkit_sft.engine.fast.elementwise import Elementwise
from toolkit_sft.engine.packing import Packing
from toolkit_sft.speed import FAMILIES


class FastDecoder:
    def __init__(self, decoder: Any) -> None:
        self._decoder, self.ops = decoder, Elementwise()
        for layer in decoder.layers:
            # Inside the layer's call, so that FSDP gathers its weights around ours too.
            layer.forward = partial(_either, layer, layer.forward)

    def __call__(self, packing: Packing) -> Tensor:
        """What the head is given at the scored places."""
        decoder = self._decoder
        x = decoder.embed_tokens(packing.ids[None]).squeeze(0)
        # Both halves of each are the same.
        cos, sin = (
            angles[0, :, None].chunk(2, dim=-1)[0].contiguous()
            for angles in decoder.rotary_emb(x, packing.positions[None])
        )
        block = Block(packing, cos, sin, self.ops, FAMILIES[decoder.config.model_type])
        for layer in decoder.layers:
            x = layer(x, block=replace(block, last=layer is decoder.layers[-1]).run)
        return block.norm(decoder.norm)(x, decoder.norm.weight)


def _either(layer: Any, own: Callable[..., Any], *args: Any, block: Any = None, **more: Any) -> Any:
    if block is None:
        return own(*args, **more)
    if layer.gradient_checkpointing and torch.is_grad_enabled():
        return checkpoint(block, layer, *args, use_reentrant=False)
    return block(layer, *args)
