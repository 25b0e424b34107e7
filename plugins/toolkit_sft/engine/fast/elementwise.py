"""What lies between the matrix products, each with its derivative written out.

So only an operation's inputs are saved, and torch.compile has five small kernels to fuse, whatever
the model, the layer or the length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Kernel = Callable[..., Any]


class Elementwise:
    def __init__(self, compiled: bool = False) -> None:
        def kernel(function: Kernel) -> Kernel:
            return torch.compile(function, dynamic=True) if compiled else function

        self._norm = kernel(_norm), kernel(_norm_gradient)
        self._swiglu = kernel(_swiglu), kernel(_swiglu_gradient)
        self._rotate = kernel(_rotate)

    def norm(self, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        """RMSNorm with a gain of `offset + weight`."""
        gain = weight.float() + offset
        if weight.requires_grad:
            return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)
        kernels = (partial(kernel, eps=eps) for kernel in self._norm)
        return _Operation.apply(*kernels, x.flatten(0, -2), gain).view(x.shape)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return _Operation.apply(*self._swiglu, gate, up)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotary positions on x [T, N, D]. cos and sin [T, 1, R / 2] turn its first R channels."""
        return _Rotation.apply(self._rotate, x, cos, sin)


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return (x * _factor(x, eps)).mul_(gain).to(x.dtype)


def _norm_gradient(grad: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, None]:
    grad, factor = grad * gain, _factor(x, eps)
    along = (grad * x).mean(dim=-1, keepdim=True) * factor.square()
    return grad.addcmul_(x, -along).mul_(factor).to(x.dtype), None


def _factor(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (length.square() / x.shape[-1] + eps).rsqrt()


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _swiglu_gradient(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = (first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin)
    return torch.cat([*turned, rest], dim=-1)


def _call(kernel: Kernel, *tensors: Tensor) -> Any:
    """A compiled kernel would be compiled again for each layout, autocast and `requires_grad`."""
    with torch.autocast(tensors[0].device.type, enabled=False):
        return kernel(*(tensor.detach().contiguous() for tensor in tensors))


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, gradient: Kernel, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.gradient = gradient
        return _call(kernel, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_call(ctx.gradient, grad, *ctx.saved_tensors)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernel = kernel
        return _call(kernel, x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, _call(ctx.kernel, grad, cos, -sin), None, None
