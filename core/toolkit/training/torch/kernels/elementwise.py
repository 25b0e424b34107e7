"""The elementwise operations between matrix products: RMSNorm, SwiGLU and rotary embeddings.

torch.compile is given the plain formulas, and fuses them. Uncompiled, each has its derivative
written out, so that it saves only its inputs and makes fewer passes over memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """RMSNorm in fp32, with a gain of `offset + weight`."""
    gain = weight.float() + offset
    if weight.requires_grad or torch.compiler.is_compiling():
        return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)
    return _FrozenNorm.apply(x, gain, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return F.silu(gate) * up if torch.compiler.is_compiling() else _SwiGLU.apply(gate, up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on the first R channels of x [..., S, N, D], by tables [S, 1, R / 2]."""
    return _rotate(x, cos, sin) if torch.compiler.is_compiling() else _Rotation.apply(x, cos, sin)


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = (length.square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, gain, factor)
        return (x * factor).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, gain, factor = ctx.saved_tensors
        grad = grad * gain
        along = (grad * x).mean(dim=-1, keepdim=True) * factor.square()
        return grad.addcmul_(x, -along).mul_(factor).to(x.dtype), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel i is paired with channel i + R / 2."""
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = (first * cos).sub_(second * sin), (second * cos).add_(first * sin)
    return torch.cat([*turned, rest], dim=-1)
