"""Casts an adapter's weights once a step, and adds up their gradients in a few kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class WorkingCopies:
    """Compute-dtype copies of some linear layers' fp32 weights, used for one step.

    Otherwise each of an adapter's hundreds of matrices takes three kernels in every pass: a cast,
    the cast of its gradient, and an addition.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._layers, self._masters = layers, [layer.weight for layer in layers]
        self._copies = [nn.Parameter(torch.empty_like(p, dtype=dtype)) for p in self._masters]
        self._total: Tensor | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Swaps the copies in. On exit, the fp32 masters get the gradients of all the passes."""
        with torch.no_grad():
            torch._foreach_copy_([*self._copies], [*self._masters])
        self._install(self._copies)
        try:
            yield
            self.collect()
        finally:
            self._install(self._masters)
        if self._total is not None:
            for master, grad in zip(self._masters, _split(self._total, self._masters), strict=True):
                master.grad = grad if master.grad is None else master.grad + grad
        self._total = None

    def collect(self) -> None:
        """Call between micro-batches, so that their gradients accumulate in fp32."""
        if any(copy.grad is not None for copy in self._copies):
            # A copy has none if a plugin has disabled or frozen its part of the adapter.
            grads = (torch.zeros_like(c) if c.grad is None else c.grad for c in self._copies)
            flat = torch.cat([grad.flatten() for grad in grads])
            self._total = flat.float() if self._total is None else self._total.add_(flat)
        for copy in self._copies:
            copy.grad = None

    def _install(self, weights: Sequence[nn.Parameter]) -> None:
        for layer, weight in zip(self._layers, weights, strict=True):
            layer._parameters["weight"] = weight


def _split(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]
