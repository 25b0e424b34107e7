"""Compiles the branches and the arithmetic between them, where each passes its check."""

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
    """One layer is checked, and its graphs serve all, so a plugin must have left them alike."""
    layers = model.layers.named_modules(prefix="layers")
    return tuner.unaltered("compiled layers", layers, "toolkit_bit.")


def compile_layers(model: BitTransformer, settings: BitSettings, tuner: Tuner) -> None:
    """The trials have a micro-batch's own shape, so their graphs are the ones that train."""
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
    """The last result says which numbers came back bit for bit, as all must."""
    add: Callable[..., tuple[Tensor, Tensor]] = arithmetic.add_to_stream
    with torch.no_grad():
        start = add(torch.zeros_like(y, dtype=torch.float64), y.flip(-1), 1)
        there = add(start[0], y, 1)
        back = add(there[0], y, -1)
        exact = (back[0] == start[0]).all() & (back[1] == start[1]).all()
        return [there, arithmetic.add_to_gradient(start[0].float(), y), exact]
