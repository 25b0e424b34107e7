"""What lies between the matrix products. These are the functions that torch.compile fuses."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """RMSNorm with a gain of `offset + weight`."""
    return _Norm.apply(x, weight.float() + offset, eps)


class _Norm(torch.autograd.Function):
    """Autograd's own derivative makes twice the passes over `x`, and saves it again in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = (length.square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, gain, factor)
        return (x * factor).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, factor = ctx.saved_tensors
        grad_gain = (grad * factor * x).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad = grad * gain
        along = (grad * x).mean(dim=-1, keepdim=True) * factor.square()
        return grad.addcmul_(x, -along).mul_(factor).to(x.dtype), grad_gain, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on x [T, N, D]. cos and sin [T, 1, R / 2] turn its first R channels."""
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """[T, N, D] to [T, ND]."""
    return (x * gate.sigmoid()).flatten(1)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """[T, N, D] to [T, ND]."""
    return (norm(x, weight, eps, 0.0) * F.silu(gate.float())).to(x.dtype).flatten(1)


@dataclass(frozen=True)
class Elementwise:
    norm: Callable[..., Tensor] = norm
    rotate: Callable[..., Tensor] = rotate
    swiglu: Callable[..., Tensor] = swiglu
    sigmoid_gate: Callable[..., Tensor] = sigmoid_gate
    gated_norm: Callable[..., Tensor] = gated_norm

    def compiled(self) -> "Elementwise":
        """For any number of tokens, so that a new length compiles nothing."""
        functions = (getattr(self, field.name) for field in fields(self))
        return Elementwise(*(torch.compile(f, dynamic=True) for f in functions))
