"""A mixture of experts' load-balancing loss, which transformers calls the auxiliary loss.

transformers takes it over a whole micro-batch, so it would depend on how a step is split. Here the
family's own function is applied to each example, and weighted by the example's supervised tokens.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from toolkit_sft.engine.packing import Packing

_FUNCTION = "load_balancing_loss_func"


def own_coefficient(model: Any) -> float | None:
    """The loss's weight in the model's own forward pass. None if the family has no such loss."""
    if _FUNCTION not in _family(model):
        return None
    config = model.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return 0.0
    names = "router_aux_loss_coef", "aux_loss_coef"
    found = (getattr(owner, name, None) for owner in (model, config) for name in names)
    return next((float(value) for value in found if value is not None), 0.0)


@contextmanager
def by_example(model: Any, batch: Packing) -> Iterator[list[Tensor]]:
    """Yields a list, to which a forward pass on the padded `batch` adds its summed loss."""
    family, sums = _family(model), []
    own, longest = family[_FUNCTION], max(batch.lengths)

    def summed(logits: tuple[Tensor, ...], *args: Any, **options: Any) -> Tensor:
        """`logits` has a tensor [..., B * S, experts] for each layer."""
        terms = [
            count * own(tuple(x.narrow(-2, row * longest, n) for x in logits), *args, **options)
            for row, (n, count) in enumerate(zip(batch.lengths, batch.scored_counts, strict=True))
        ]
        sums.append(torch.stack(terms).sum())
        return sums[-1]

    family[_FUNCTION] = summed
    try:
        yield sums
    finally:
        family[_FUNCTION] = own


def _family(model: Any) -> dict[str, Any]:
    """The globals of the model's `forward`, which finds the function there."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return vars(sys.modules[inspect.unwrap(type(base).forward).__module__])
