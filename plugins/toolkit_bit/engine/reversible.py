"""A residual layer whose backward pass rebuilds its input, bit for bit, from its output.

    y1 = x1 + f(x2)        x2 = y2 - g(y1)
    y2 = x2 + g(y1)        x1 = y1 - f(x2)

In floating point, (x + y) - y is not x. The next branch would magnify the difference, and so on
down the stack. So the streams are fixed-point numbers: multiples of 2^-32, held in fp64, where sums
below 2^21 in size are exact. An integer type would be as exact, but would hide a NaN.

Each layer is its own node of the graph, with its parameters as inputs. So FSDP2's hooks gather and
free a layer's weights around its backward pass, as they do for any other module.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_SCALE = 2.0**32


class Trail:
    """All that one forward pass keeps of its layers: the streams after the last of them."""

    streams: tuple[Tensor, Tensor]
    depth = 0


def to_stream(x: Tensor) -> Tensor:
    """`x` in fixed point. Its gradient passes straight through the rounding."""
    wide = x.double()
    return (wide - wide.detach()) + _in_units(wide.detach()) / _SCALE


def couple(
    f: nn.Module, g: nn.Module, x1: Tensor, x2: Tensor, trail: Trail
) -> tuple[Tensor, Tensor]:
    """One layer. The layers that share a `trail` must follow each other directly."""
    return _Coupling.apply(f, g, trail, x1, x2, *_trained(f), *_trained(g))


class _Coupling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, f: nn.Module, g: nn.Module, trail: Trail, x1: Tensor, x2: Tensor, *_: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.f = _Call(f, x2.device)
        y1 = x1.add(_in_units(f(_narrowed(x2, f))), alpha=1 / _SCALE)
        ctx.g = _Call(g, x2.device)
        y2 = x2.add(_in_units(g(_narrowed(y1, g))), alpha=1 / _SCALE)
        trail.streams, trail.depth = (y1.detach(), y2.detach()), trail.depth + 1
        ctx.trail, ctx.depth = trail, trail.depth
        return y1, y2

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad1: Tensor, grad2: Tensor) -> tuple[Tensor | None, ...]:
        trail = ctx.trail
        if trail.depth != ctx.depth:
            raise RuntimeError("reversible layers allow one backward pass for each forward pass")
        y1, y2 = trail.streams
        x2, through_g, of_g = ctx.g.undo(y1, y2, grad2)
        grad1 = grad1 + through_g
        x1, through_f, of_f = ctx.f.undo(x2, y1, grad1)
        trail.streams, trail.depth = (x1, x2), trail.depth - 1
        if not trail.depth:
            del trail.streams  # The graph, and so the trail, lives as long as the loss does.
        return None, None, None, grad1, grad2 + through_f, *of_f, *of_g


class _Call:
    """A branch, with what it takes to repeat a call exactly: the random state, and autocast."""

    def __init__(self, branch: nn.Module, device: torch.device) -> None:
        self._branch, self._device = branch, device
        self._random_state = self._generator().get_state()
        self._autocast = torch.is_autocast_enabled(device.type)
        self._autocast_dtype = torch.get_autocast_dtype(device.type)

    def undo(
        self, source: Tensor, total: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """`total - branch(source)`, and the gradients of `source` and of the parameters."""
        x = _narrowed(source, self._branch).detach().requires_grad_()
        with self._as_before():
            y = self._branch(x)
        through, *own = torch.autograd.grad(y, (x, *_trained(self._branch)), grad.to(y.dtype))
        return total.sub(_in_units(y.detach()), alpha=1 / _SCALE), through, own

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        generator = self._generator()
        present = generator.get_state()
        generator.set_state(self._random_state)
        # No cache: the casts that autocast kept from the forward pass have no graph behind them.
        autocast = torch.autocast(
            self._device.type, self._autocast_dtype, self._autocast, cache_enabled=False
        )
        try:
            with torch.enable_grad(), autocast:
                yield
        finally:
            generator.set_state(present)

    def _generator(self) -> torch.Generator:
        if self._device.type == "cuda":
            return torch.cuda.default_generators[self._device.index]
        return torch.default_generator


def _in_units(x: Tensor) -> Tensor:
    """Whole multiples of 2^-32. bf16 and fp32 have the range, so only the rounding is inexact."""
    return x.mul(_SCALE).round_()


def _narrowed(stream: Tensor, branch: nn.Module) -> Tensor:
    return stream.to(next(branch.parameters()).dtype)


def _trained(branch: nn.Module) -> list[Tensor]:
    return [parameter for parameter in branch.parameters() if parameter.requires_grad]
