"""Compiles each half of a layer for any token count, if it matches eager results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.training.torch import Tuner
from toolkit_sft.engine.fast import lora
from toolkit_sft.engine.fast.block import Half


class CompiledHalves:
    """A `Block.call` that uses a half's compiled form, if there is one."""

    def __init__(self) -> None:
        self._compiled: dict[Half, Callable[..., Any] | None] = {}

    def __call__(self, half: Half, layer: Any, offset: float, *tensors: Tensor) -> Any:
        compiled = self._compiled.get(half)
        # Evaluation, and a size of 1, would each compile a graph of their own.
        if not (compiled and layer.training and len(tensors[0]) > 1):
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
