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
from toolkit_sft.engine.fast.attention import Attention
from toolkit_sft.engine.fast.block import Block, Half, normalize
from toolkit_sft.engine.packing import Packing
from toolkit_sft.planning.fast_path import FAMILIES

# Realistic, since a kernel is autotuned for the first size that it sees. They differ from any model
# width, because torch.compile assumes that sizes that are equal once are always equal.
_TRIAL_LENGTHS = 601, 400


class FastDecoder:
    def __init__(self, decoder: Any, delta_net: DeltaNet | None) -> None:
        self._decoder, self._delta_net = decoder, delta_net
        self.attention = Attention(decoder.config)
        self._compiled: CompiledHalves | None = None
        for layer in decoder.layers:
            # Replace `forward`, so that FSDP's hooks unshard the weights for the fast path too.
            layer.forward = partial(_either, layer, layer.forward)

    def __call__(self, packing: Packing) -> Tensor:
        """The final hidden states (the head's input) at supervised positions."""
        decoder = self._decoder
        x = decoder.embed_tokens(packing.ids[None]).squeeze(0)
        blocks = self._blocks(packing, x, self._compiled or Half.__call__)
        if self._compiled:
            x = x if x.requires_grad else x.detach().requires_grad_()  # As in every other layer.
        blocks[-1] = replace(blocks[-1], last=True)
        for layer, block in zip(decoder.layers, blocks, strict=True):
            x = layer(x, block=block.run)
        return normalize(decoder.norm, blocks[-1].gain_offset, x)

    def tune(self, tuner: Tuner) -> None:
        layers = (layer for layer in self._decoder.layers if hasattr(layer, "self_attn"))
        if layer := next(layers, None):
            self.attention.tune(tuner, layer.self_attn)

    def compile(self, tuner: Tuner) -> None:
        """Call it in training mode, and under training's autocast."""
        examples = [(np.zeros(n, np.int64), np.arange(n) > 0) for n in _TRIAL_LENGTHS]
        decoder, compiled = self._decoder, CompiledHalves()
        x = tuner.random(sum(_TRIAL_LENGTHS), decoder.config.hidden_size)
        x = x.to(tuner.dtype if isinstance(decoder.layers[0], FSDPModule) else decoder.norm.weight)
        block = self._blocks(Packing(examples, tuner.device), x, partial(compiled.trying, tuner))[0]
        for layer in {hasattr(each, "linear_attn"): each for each in decoder.layers[::-1]}.values():
            if isinstance(layer, FSDPModule):
                layer.unshard()
            block.run(layer, x)
            if isinstance(layer, FSDPModule):
                layer.reshard()
        self._compiled = compiled

    def _blocks(self, packing: Packing, x: Tensor, call: Callable[..., Any]) -> list[Block]:
        """One for each layer. Gemma3 has other rotary tables for each type of layer."""
        config, rotary = self._decoder.config, self._decoder.rotary_emb
        shared = FAMILIES[config.model_type].gain_offset, self.attention, self._delta_net, call

        def block(*kind: str) -> Block:
            cos, sin = _rotary_tables(rotary, packing, x, *kind)
            return Block(packing, cos, sin, *shared)

        if not isinstance(rotary.rope_type, dict):
            return [block()] * len(self._decoder.layers)
        by_kind = {kind: block(kind) for kind in dict.fromkeys(config.layer_types)}
        return [by_kind[kind] for kind in config.layer_types]


def _rotary_tables(rotary: Any, packing: Packing, x: Tensor, *kind: str) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [T, 1, R / 2]. transformers duplicates them to R channels."""

    def at(positions: Tensor) -> list[Tensor]:
        rows = 3 if hasattr(rotary, "mrope_section") else None  # Time, height and width are equal.
        tables = rotary(x, positions.expand(rows, 1, -1) if rows else positions[None], *kind)
        return [t[0, :, None].chunk(2, dim=-1)[0].to(x.dtype).contiguous() for t in tables]

    cos, sin = at(packing.positions)
    if rotary.rope_type == "longrope":  # A sequence's own length chooses its frequencies.
        most = rotary.config.rope_parameters["original_max_position_embeddings"]
        if min(packing.lengths) <= most < max(packing.lengths):
            is_long = (packing.bounds.diff() > most)[packing.rows, None, None]
            short = at(packing.positions.clamp(max=most - 1))
            cos, sin = cos.where(is_long, short[0]), sin.where(is_long, short[1])
    return cos, sin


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
        switched = map(lora.is_switched, half.linears(layer))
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
    masks = [lora.draw_mask(linear, tensors[0]) for linear in half.linears(layer)]
    inputs = [tensor.contiguous() for tensor in tensors]
    for tensor in (*inputs, *masks):
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(half.compute, layer, offset, masks, *inputs)


def _with_masks(
    compute: Callable[..., Any], layer: Any, offset: float, masks: list[Any], *tensors: Tensor
) -> Any:
    return compute(layer, partial(lora.project_plainly, list(masks)), offset, *tensors)
