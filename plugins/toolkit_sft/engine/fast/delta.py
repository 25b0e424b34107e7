"""Qwen3.5's Gated DeltaNet for the CPU.

Each head keeps a matrix M, and at each token:  M <- exp(g) M;  M <- M + beta k (v - k'M);  o = q'M.
Within a chunk of C tokens that is one triangular system, so only the chunks are run in turn.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """The short causal convolution of x [B, S, W] by weight [W, taps], and its SiLU."""
    taps = weight.shape[1]
    # As an image one pixel high with its channels last, which spares two transposes.
    image = F.pad(x, (0, 0, taps - 1, 0))[:, None].permute(0, 3, 1, 2)
    mixed = F.conv2d(image, weight[:, None, None], groups=len(weight))
    return F.silu(mixed.permute(0, 2, 3, 1).squeeze(1))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """q, k and v [B, S, N, D], and g and beta [B, S, N], give [B, S, N, D]."""
    with torch.autocast(q.device.type, enabled=False):
        state = v.new_zeros((len(v), v.shape[2], k.shape[-1], v.shape[-1]), dtype=torch.float32)
        outputs = []
        for chunk in zip(*(x.split(_CHUNK, dim=1) for x in (q, k, v, g, beta)), strict=True):
            out, state = _chunk(state, *(x.transpose(1, 2).float() for x in chunk))
            outputs.append(out.transpose(1, 2).to(v.dtype))
        return torch.cat(outputs, dim=1)


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """All of one chunk's work at once, while it is in the cache. Tensors are [B, N, C, ...]."""
    q, k = (
        _unit(x, scale).repeat_interleave(v.shape[1] // x.shape[1], dim=1)
        for x, scale in ((q, q.shape[-1] ** -0.5), (k, 1.0))
    )
    total, beta = g.cumsum(dim=-1)[..., None], beta[..., None]  # The log of the decay so far.
    between = (total - total.mT).tril().exp().tril()  # From token j to the later token i.
    so_far = total.exp()
    surprise = beta * (v - so_far * (k @ state))
    system = (k @ k.mT) * (beta * between)
    written = torch.linalg.solve_triangular(system, surprise, upper=False, unitriangular=True)
    out = so_far * (q @ state) + ((q @ k.mT) * between) @ written
    return out, so_far[:, :, -1:] * state + k.mT @ (written * between[:, :, -1:].mT)


def _unit(x: Tensor, scale: float) -> Tensor:
    return x * ((x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() * scale)
