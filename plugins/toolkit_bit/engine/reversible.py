"""A residual layer whose backward pass rebuilds its input, bit for bit, from its output.

    y1 = x1 + f(x2)        x2 = y2 - g(y1)
    y2 = x2 + g(y1)        x1 = y1 - f(x2)

In floating point, (x + y) - y is not x. The next branch would magnify the difference, and so on
down the stack. So the streams are fixed-point numbers: multiples of 2^-32, held in fp64, where sums
below 2^21 in size are exact. An integer type would be as exact, but would hide a NaN.

A `Trail` holds the streams, and their gradients in fp32. Layers pass each other a "narrow" copy in
the weights' dtype, which is what the next branch reads.

Each layer is its own node of the graph, with its parameters as inputs. So FSDP2's hooks gather and
free a layer's weights around its backward pass, as they do for any other module.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_SCALE = 2.0**32


def _add_to_stream(stream: Tensor, y: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """`stream + sign * y`, with `y` rounded to fixed point, and a copy in `y`'s dtype."""
    # bf16 and fp32 have the range, so only the rounding is inexact.
    units = (y.float() if y.dtype == torch.float16 else y).mul(_SCALE).round_()
    total = stream.add(units, alpha=sign / _SCALE)
    return total, total.to(y.dtype)


def _add_to_gradient(grad: Tensor, through: Tensor) -> tuple[Tensor, Tensor]:
    total = grad + through
    return total, total.to(through.dtype)


@dataclass(frozen=True)
class Arithmetic:
    """The residual additions between branches. Compiled, each is one pass over memory."""

    add_to_stream: Callable[..., tuple[Tensor, Tensor]] = _add_to_stream
    add_to_gradient: Callable[..., tuple[Tensor, Tensor]] = _add_to_gradient


class Trail:
    """The only activations that a forward pass keeps. Each pair is (exact, narrow copy)."""

    streams: list[tuple[Tensor, Tensor]]
    gradients: list[tuple[Tensor, Tensor]] | None = None
    depth = 0

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic

    def begin(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Both streams start as `x`. Its gradient passes straight through the rounding."""
        exact, _ = _add_to_stream(torch.zeros_like(x, dtype=torch.float64), x.detach(), 1)
        # Cast with the kernel that the backward pass will use, so that both round alike.
        with torch.no_grad():
            start = self._arithmetic.add_to_stream(exact, torch.zeros_like(x, dtype=dtype), 1)
        self._dtype, self.streams = dtype, [start, start]
        return start[1] + (x - x.detach()).to(dtype)

    def end(self, *narrow: Tensor) -> list[Tensor]:
        """The last layer's outputs in fp32, from the exact streams. Gradients go to `narrow`."""
        pairs = zip(self.streams, narrow, strict=True)
        return [exact.float() + (x - x.detach()) for (exact, _), x in pairs]

    def add(self, which: int, y: Tensor, sign: int) -> None:
        y = y.detach().to(self._dtype)  # Under autocast it is narrower than the weights.
        self.streams[which] = self._arithmetic.add_to_stream(self.streams[which][0], y, sign)

    def take_gradients(self, *grads: Tensor) -> None:
        """Keep the fp32 gradients, plus whatever a hook added to their narrow copies."""
        held: list[Any] = self.gradients or [(None, None)] * 2
        self.gradients = [
            (grad.float() if exact is None else exact, grad)
            if exact is None or grad is given
            else (exact + (grad - given), grad)
            for grad, (exact, given) in zip(grads, held, strict=True)
        ]

    def undo(self, which: int, call: "_Call") -> list[Tensor]:
        """Subtract a branch's output from stream `which`; return its parameters' gradients."""
        assert self.gradients
        other = 1 - which
        y, through, own = call.again(self.streams[other][1], self.gradients[which][1])
        self.add(which, y, -1)
        self.gradients[other] = self._arithmetic.add_to_gradient(self.gradients[other][0], through)
        return own


def couple(
    f: nn.Module, g: nn.Module, x1: Tensor, x2: Tensor, trail: Trail
) -> tuple[Tensor, Tensor]:
    """One layer. The layers that share a `trail` must follow each other directly."""
    return _Coupling.apply(f, g, trail, x1, x2, *_trained(f), *_trained(g))


class _Coupling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, f: nn.Module, g: nn.Module, trail: Trail, x1: Tensor, x2: Tensor, *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.f = _Call(f, x2.device)
        trail.add(0, ctx.f.first(trail.streams[1][1]), 1)
        ctx.g = _Call(g, x2.device)
        trail.add(1, ctx.g.first(trail.streams[0][1]), 1)
        trail.depth += 1
        ctx.trail, ctx.depth = trail, trail.depth
        return tuple(narrow.detach() for _, narrow in trail.streams)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        trail = ctx.trail
        if trail.depth != ctx.depth:
            raise RuntimeError("reversible layers allow one backward pass for each forward pass")
        trail.take_gradients(*grads)
        of_g = trail.undo(1, ctx.g)
        of_f = trail.undo(0, ctx.f)
        grads = tuple(narrow for _, narrow in trail.gradients)
        trail.depth -= 1
        if not trail.depth:  # The graph, and so the trail, lives as long as the loss does.
            del trail.streams, trail.gradients
        return None, None, None, *grads, *of_f, *of_g


class _Call:
    """A branch, with what it takes to repeat a call exactly: the random state, and autocast."""

    def __init__(self, branch: nn.Module, device: torch.device) -> None:
        self._branch, self._device = branch, device
        self._random_state = self._generator().get_state()
        self._autocast = torch.is_autocast_enabled(device.type)
        self._autocast_dtype = torch.get_autocast_dtype(device.type)

    def first(self, x: Tensor) -> Tensor:
        """Runs with grad enabled but saves nothing: no-grad kernels would round unlike `again`."""
        keep_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none)
        with torch.set_grad_enabled(self._branch.training), keep_nothing:
            return self._branch(x.detach().requires_grad_())

    def again(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The branch's output, and the gradients of `x` and of the parameters."""
        x = x.detach().requires_grad_()
        with self._as_before():
            y = self._branch(x)
        through, *own = torch.autograd.grad(y, (x, *_trained(self._branch)), grad.to(y.dtype))
        return y, through, own

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        generator = self._generator()
        present = generator.get_state()
        generator.set_state(self._random_state)
        # No cache: the casts that autocast kept from the forward pass have no graph behind them.
        # With autocast off it stays at its default, or a compiled branch would be compiled again.
        autocast = torch.autocast(
            self._device.type, self._autocast_dtype, self._autocast, not self._autocast
        )
        try:
            with torch.enable_grad(), autocast:
                yield
        finally:
            generator.set_state(present)

    def _generator(self) -> torch.Generator:
        if self._device.type == "cpu":
            return torch.default_generator
        return torch.get_device_module(self._device).default_generators[self._device.index]


def _trained(branch: nn.Module) -> list[Tensor]:
    return [parameter for parameter in branch.parameters() if parameter.requires_grad]
