"""Runs a transformers decoder through `Block`. The decoder's own forward pass still works."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from toolkit.training.torch import Tuner
from toolkit.training.torch.kernels import DeltaNet
from toolkit_sft.engine.fast import lora
from toolkit_sft.engine.fast.block import Block, Half, normalize
from toolkit_sft.engine.packing import Packing
from toolkit_sft.planning.fast_path import FAMILIES

# Realistic, since a kernel is autotuned for the first size that it sees. They differ from any model
# width, because torch.compile assumes that sizes that are equal once are always equal.
_TRIAL_LENGTHS = 601, 400


class FastDecoder:
    def __init__(self, decoder: Any, delta_net: DeltaNet | None) -> None:
        self._decoder, self._delta_net = decoder, delta_net
        self._compiled: CompiledHalves | None = None
        for layer in decoder.layers:
            # Replace `forward`, so that FSDP's hooks unshard the weights for the fast path too.
            layer.forward = partial(_either, layer, layer.forward)

    def __call__(self, packing: Packing) -> Tensor:
        """The final hidden states (the head's input) at supervised positions."""
        decoder = self._decoder
        x = decoder.embed_tokens(packing.ids[None]).squeeze(0)
        block = self._block(packing, x)
        if self._compiled:
            block = replace(block, call=self._compiled)
            x = x if x.requires_grad else x.detach().requires_grad_()  # As in every other layer.
        for layer in decoder.layers:
            x = layer(x, block=replace(block, last=layer is decoder.layers[-1]).run)
        return normalize(decoder.norm, block.gain_offset, x)

    def compile(self, tuner: Tuner) -> None:
        """Call it in training mode, and under training's autocast."""
        examples = [(np.zeros(n, np.int64), np.arange(n) > 0) for n in _TRIAL_LENGTHS]
        decoder, compiled = self._decoder, CompiledHalves()
        x = tuner.random(sum(_TRIAL_LENGTHS), decoder.config.hidden_size)
        x = x.to(tuner.dtype if isinstance(decoder.layers[0], FSDPModule) else decoder.norm.weight)
        block = self._block(Packing(examples, tuner.device), x)
        block = replace(block, call=partial(compiled.trying, tuner))
        for layer in {hasattr(each, "linear_attn"): each for each in decoder.layers[::-1]}.values():
            if isinstance(layer, FSDPModule):
                layer.unshard()
            block.run(layer, x)
            if isinstance(layer, FSDPModule):
                layer.reshard()
        self._compiled = compiled

    def _block(self, packing: Packing, x: Tensor) -> Block:
        """The rotary tables are [T, 1, R / 2]; transformers duplicates them to R channels."""
        rotary, positions = self._decoder.rotary_emb, packing.positions[None]
        if hasattr(rotary, "mrope_section"):  # M-RoPE: time, height and width are equal for text.
            positions = positions.expand(3, -1, -1)
        cos, sin = (t[0, :, None].chunk(2, dim=-1)[0].contiguous() for t in rotary(x, positions))
        offset = FAMILIES[self._decoder.config.model_type]
        return Block(packing, cos, sin, offset, self._delta_net)


def _either(layer: Any, own: Callable[..., Any], *args: Any, block: Any = None, **more: Any) -> Any:
    if block is None:
        return own(*args, **more)
    if layer.gradient_checkpointing and torch.is_grad_enabled():
        return checkpoint(block, layer, *args, use_reentrant=False)
    return block(layer, *args)


class CompiledHalves:
    """A `Block.call` that uses a half's compiled form, if there is one."""

    def __init__(self) -> None:
        self._compiled: dict[Half, Callable[..., Any] | None] = {}

    def __call__(self, half: Half, layer: Any, offset: float, *tensors: Tensor) -> Any:
        compiled = self._compiled.get(half)
        # Evaluation, a size of 1 and a disabled adapter would each compile a graph of their own.
        usual = layer.training and len(tensors[0]) > 1
        switched = (lora.is_switched(layer.get_submodule(name)) for name in half.linears)
        if not (compiled and usual) or any(switched):
            return half(layer, offset, *tensors)
        return _call(compiled, half, layer, offset, *tensors)

    def trying(self, tuner: Tuner, half: Half, layer: Any, offset: float, *tensors: Tensor) -> Any:
        """A `Block.call` that first compiles the half, and checks it on these very inputs."""
        inputs = [t.detach().requires_grad_(t.requires_grad) for t in tensors]
        compiled = tuner.compile_whole(_with_masks)
        ways = half, partial(_call, compiled, half)
        name = f"compiled layers, {half.name}"
        if tuner.passes(name, *ways, layer, offset, *inputs, parameters=layer.parameters()):
            self._compiled[half] = compiled
        return half(layer, offset, *tensors)


def _call(
    compiled: Callable[..., Any], half: Half, layer: Any, offset: float, *tensors: Tensor
) -> Any:
    """Dropout masks are drawn outside the graph, as in eager mode, so that both train alike."""
    masks = [lora.draw_mask(layer.get_submodule(name), tensors[0]) for name in half.linears]
    inputs = [tensor.contiguous() for tensor in tensors]
    for tensor in (*inputs, *masks):
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(half.compute, layer, offset, masks, *inputs)


def _with_masks(
    compute: Callable[..., Any], layer: Any, offset: float, masks: list[Any], *tensors: Tensor
) -> Any:
    return compute(layer, partial(lora.project_plainly, list(masks)), offset, *tensors)
