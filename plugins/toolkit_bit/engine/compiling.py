"""Compiles each branch and the residual-stream arithmetic, if they match eager results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.training.torch import Tuner
from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.engine.reversible import Arithmetic
from toolkit_bit.settings import BitSettings

_BRANCHES = {"attention": "compiled attention", "feed_forward": "compiled feed-forward"}


def can_compile(model: BitTransformer, tuner: Tuner) -> bool:
    """All layers share the graphs checked on the first, so no plugin may have altered any."""
    layers = model.layers.named_modules(prefix="layers")
    return tuner.unaltered("compiled layers", layers, "toolkit_bit.")


def compile_layers(model: BitTransformer, settings: BitSettings, tuner: Tuner) -> None:
    """The checks use a real micro-batch's shape, so training reuses their graphs."""
    x = tuner.random(settings.micro_batch_size, settings.seq_length, settings.d_model)
    first: Any = model.train().layers[0]
    first.unshard()
    for name, title in _BRANCHES.items():
        branch = first.get_submodule(name)
        inputs = branch, x, *branch.tables(x)
        compiled = tuner.compile(
            title, type(branch).compute, *inputs, parameters=branch.parameters()
        )
        for layer in model.layers:
            vars(layer.get_submodule(name))["compiled"] = compiled
    first.reshard()

    plain = Arithmetic()
    tuned = Arithmetic(*map(tuner.compile_whole, (plain.add_to_stream, plain.add_to_gradient)))
    ways = (partial(_there_and_back, way) for way in (plain, tuned))
    if tuner.passes("compiled stream arithmetic", *ways, x.detach()):
        model.arithmetic = tuned


def _there_and_back(arithmetic: Arithmetic, y: Tensor) -> list[Any]:
    """Adds `y` to a stream and subtracts it. The last result is whether that was bit-exact."""
    add: Callable[..., tuple[Tensor, Tensor]] = arithmetic.add_to_stream
    with torch.no_grad():
        start = add(torch.zeros_like(y, dtype=torch.float64), y.flip(-1), 1)
        there = add(start[0], y, 1)
        back = add(there[0], y, -1)
        exact = (back[0] == start[0]).all() & (back[1] == start[1]).all()
        return [there, arithmetic.add_to_gradient(start[0].float(), y), exact]
