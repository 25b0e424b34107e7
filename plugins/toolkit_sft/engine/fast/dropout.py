"""Dropout as a list of the dropped elements.

At a rate of 0.05 that takes a twentieth of a mask's random numbers, and no pass over the tensor.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_FEW = 100  # With this many expected, the chance that none is dropped is below 1e-43.


def draw(count: int, rate: float, device: torch.device) -> Tensor:
    """Which of `count` elements are dropped, each on its own with probability `rate`.

    The gaps between them are geometric. An element may be listed more than once.
    """
    expected = count * rate
    kind = torch.int32 if count < 2**31 else torch.int64
    if expected < _FEW:
        return (torch.rand(count, device=device) < rate).nonzero()[:, 0].to(kind)
    # Ten deviations too many, so that they reach the end and the host never waits for a count.
    uniform = torch.rand(int(expected + 10 * math.sqrt(expected)), device=device)
    gaps = uniform.neg_().log1p_().div_(math.log1p(-rate)).long().add_(1)
    places = gaps.cumsum_(0).sub_(1)
    return places.where(places < count, places[0]).to(kind)


@contextmanager
def kept(x: Tensor, places: Tensor | None, zeroed: bool = False) -> Iterator[None]:
    """The contiguous `x` gets back its values at `places`. Until then they may be `zeroed`."""
    if places is None:
        yield
        return
    # Through `.data`, since autograd may have saved `x` and would take this for a change.
    flat, places = x.data.view(-1), places.long()
    values = flat.gather(0, places)
    if zeroed:
        flat.scatter_(0, places, 0)
    yield
    flat.scatter_(0, places, values)
