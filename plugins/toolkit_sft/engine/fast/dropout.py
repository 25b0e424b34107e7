"""Dropout on an adapter's input. The 1 / (1 - p) factor is folded into the adapter's scale.

A CPU samples the indices to drop: at a rate of 0.05 that takes a twentieth of a mask's random
numbers, and no pass over the tensor. A GPU draws a mask, which takes fewer kernel launches.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_FEW = 100  # With this many drops expected, the chance of none is below 1e-43.


def draw(x: Tensor, rate: float) -> Tensor | None:
    """For x [T, H]: the indices to drop on a CPU, or else a mask of the elements to keep."""
    return (draw_places if x.is_cpu else draw_mask)(x, rate) if rate else None


@contextmanager
def applied(x: Tensor, dropped: Tensor | None) -> Iterator[Tensor]:
    """Yields contiguous `x` with dropout applied, perhaps in place; `x` is restored on exit."""
    if dropped is None or dropped.dtype == torch.bool:
        yield x if dropped is None else x * dropped
        return
    with _restored(x, dropped) as (flat, places):
        flat.scatter_(0, places, 0)
        yield x


def add_product(total: Tensor, left: Tensor, right: Tensor, dropped: Tensor | None) -> None:
    """Add `left @ right` to `total`, except at the dropped elements."""
    if dropped is None:
        total.addmm_(left, right)
    elif dropped.dtype == torch.bool:
        total.addcmul_(left @ right, dropped)
    else:
        with _restored(total, dropped):
            total.addmm_(left, right)


def as_mask(dropped: Tensor | None, x: Tensor) -> Tensor | None:
    if dropped is None or dropped.dtype == torch.bool:
        return dropped
    kept = x.new_ones(x.shape, dtype=torch.bool)
    kept.view(-1).index_fill_(0, dropped.long(), False)
    return kept


def draw_mask(x: Tensor, rate: float) -> Tensor:
    """True where an element is kept."""
    return x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - rate)


def draw_places(x: Tensor, rate: float) -> Tensor:
    """Flat indices to drop, each independently with probability `rate`.

    The gaps between them are geometric. An index may be listed more than once.
    """
    count = x.numel()
    expected, kind = count * rate, torch.int32 if count < 2**31 else torch.int64
    if expected < _FEW:
        return (torch.rand(count) < rate).nonzero()[:, 0].to(kind)
    # Draw ten standard deviations more gaps than expected, so that they span the tensor.
    uniform = torch.rand(int(expected + 10 * math.sqrt(expected)))
    gaps = uniform.neg_().log1p_().div_(math.log1p(-rate)).long().add_(1)
    places = gaps.cumsum_(0).sub_(1)
    return places.where(places < count, places[0]).to(kind)


@contextmanager
def _restored(x: Tensor, places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    # Through `.data`, since autograd may have saved `x` and would take this for a change.
    flat, places = x.data.view(-1), places.long()
    if x.itemsize == 2:  # For 16-bit floats, `scatter_` would copy the whole tensor to fp32.
        flat = flat.view(torch.int16)
    values = flat.gather(0, places)
    yield flat, places
    flat.scatter_(0, places, values)
