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

_MANY = 1001  # Unlike any width: torch.compile takes sizes that are equal once to be so always.


class FastDecoder:
    def __init__(self, decoder: Any) -> None:
        self._decoder, self._ops = decoder, Elementwise()
        for layer in decoder.layers:
            # Inside the layer's call, so that FSDP gathers its weights around ours too.
            layer.forward = partial(_either, layer, layer.forward)

    def __call__(self, packing: Packing) -> Tensor:
        """What the head is given at the scored places."""
        decoder = self._decoder
        x = decoder.embed_tokens(packing.ids[None]).squeeze(0)
        angles = self._angles(x, packing.positions)
        block = Block(packing, *angles, self._ops, FAMILIES[decoder.config.model_type])
        for layer in decoder.layers:
            x = layer(x, block=replace(block, last=layer is decoder.layers[-1]).run)
        return block.norm(decoder.norm)(x, decoder.norm.weight)

    def compile(self, device: torch.device, dtype: torch.dtype) -> None:
        """Now, and on many tokens: a kernel is tuned for the first size that it meets."""
        ops, config = Elementwise(compiled=True), self._decoder.config
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

        def ones(*shape: int) -> Tensor:
            return torch.ones(_MANY, *shape, device=device, dtype=dtype, requires_grad=True)

        x, heads = ones(config.hidden_size), ones(config.num_attention_heads, size)
        for out in (
            ops.norm(x, x.detach()[0], 1e-6),
            ops.swiglu(ones(config.intermediate_size), ones(config.intermediate_size)),
            ops.rotate(heads, *self._angles(x, torch.arange(_MANY, device=device))),
        ):
            out.sum().backward()
        self._ops = ops

    def _angles(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [T, 1, R / 2]. transformers repeats each to make R."""
        both = self._decoder.rotary_emb(x, positions[None])
        cos, sin = (half[0, :, None].chunk(2, dim=-1)[0].contiguous() for half in both)
        return cos, sin


def _either(layer: Any, own: Callable[..., Any], *args: Any, block: Any = None, **more: Any) -> Any:
    if block is None:
        return own(*args, **more)
    if layer.gradient_checkpointing and torch.is_grad_enabled():
        return checkpoint(block, layer, *args, use_reentrant=False)
    return block(layer, *args)
