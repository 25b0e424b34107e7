"""Gated DeltaNet, the linear attention of Qwen3.5.

Each head keeps a matrix M, and at each token:  M <- exp(g) M;  M <- M + beta k (v - k'M);  o = q'M.
Within a chunk of C tokens that is one triangular system, so only the chunks are run in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from toolkit.training.torch.tuning import Tuner

_CHUNK = 64
_TRIAL_LENGTH = 1024


@dataclass
class DeltaNet:
    """A short convolution and the gated delta rule. Tuned, they are flash-linear-attention's.

    Attributes:
        key_heads: The heads of q and k.
        key_size: The size of each.
        value_heads: The heads of v.
        value_size: The size of each.
        uses_fla: Whether `tune` has chosen flash-linear-attention's kernels.
    """

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    uses_fla: bool = False

    def __call__(self, qkv: Tensor, weight: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """qkv [B, S, W], the convolution's weight [W, taps], g and beta [B, S, N]: [B, S, N, D]."""
        return self._run(qkv, weight, g, beta, None)[0]

    def continued(
        self, qkv: Tensor, weight: Tensor, g: Tensor, beta: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same from an fp32 `state` [B, N, key size, D]. Also returns the state at the end.

        A token whose g and beta are 0 leaves the state alone. Such tokens can therefore pad the
        end, or give the convolution its context at the start.
        """
        return self._run(qkv, weight, g, beta, state)

    def _run(self, qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        if self.uses_fla:
            return self._mix(_fla_convolve, _fla_rule, qkv, *rest)
        # Recompute it: it is cheap, and would save more activations than the rest of its layer.
        plain = partial(self._mix, convolve, delta_rule if qkv.is_cpu else batched_delta_rule)
        return checkpoint(plain, qkv, *rest, use_reentrant=False)

    def tune(self, tuner: Tuner, taps: int) -> None:
        """Try fla's kernels, except in a deterministic run: fla autotunes them by timing."""
        wanted = tuner.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()
        if not tuner.agreed(wanted and find_spec("fla") is not None):
            return
        qkv = tuner.random(1, _TRIAL_LENGTH, sum(self._widths()))
        weight = tuner.random(qkv.shape[-1], taps, std=0.5).detach()
        a, b = tuner.random(2, 1, _TRIAL_LENGTH, self.value_heads).detach()
        g, beta = -0.1 * F.softplus(a.float()), b.sigmoid()
        inputs = qkv, weight, g.requires_grad_(), beta.requires_grad_()
        tuned = replace(self, uses_fla=True)
        self.uses_fla = tuner.passes("flash-linear-attention", self, tuned, *inputs)

    def _widths(self) -> list[int]:
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]

    def _mix(
        self,
        convolution: Callable[..., Tensor],
        rule: Callable[..., tuple[Tensor, Tensor]],
        qkv: Tensor,
        weight: Tensor,
        *gates_and_state: Any,
    ) -> tuple[Tensor, Tensor]:
        q, k, v = convolution(qkv, weight).split(self._widths(), dim=-1)
        q, k = (x.unflatten(2, (-1, self.key_size)) for x in (q, k))
        return rule(q, k, v.unflatten(2, (-1, self.value_size)), *gates_and_state)


def _fla_convolve(x: Tensor, weight: Tensor) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(x, weight, activation="silu")[0]


def _fla_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    states = {"initial_state": state, "output_final_state": state is not None}
    return chunk_gated_delta_rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **states)


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """The short causal convolution of x [B, S, W] by weight [W, taps], and its SiLU."""
    taps = weight.shape[1]
    # As an image one pixel high with its channels last, which spares two transposes.
    image = F.pad(x, (0, 0, taps - 1, 0))[:, None].permute(0, 3, 1, 2)
    mixed = F.conv2d(image, weight[:, None, None], groups=len(weight))
    return F.silu(mixed.permute(0, 2, 3, 1).squeeze(1))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """q, k and v [B, S, N, D], and g and beta [B, S, N], give [B, S, N, D] and the last state."""
    with torch.autocast(q.device.type, enabled=False):
        if state is None:
            state = v.new_zeros((len(v), v.shape[2], k.shape[-1], v.shape[-1]), dtype=torch.float32)
        outputs = []
        for chunk in zip(*(x.split(_CHUNK, dim=1) for x in (q, k, v, g, beta)), strict=True):
            out, state = _chunk(state, *(x.transpose(1, 2).float() for x in chunk))
            outputs.append(out.transpose(1, 2).to(v.dtype))
        return torch.cat(outputs, dim=1), state


def batched_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`delta_rule` for a GPU: batched over chunks, but for one sequential state update each."""
    length, dtype = v.shape[1], v.dtype

    def in_chunks(x: Tensor) -> Tensor:
        """[chunks, B, N, C, ...]. Padding has a beta of 0, and so writes nothing."""
        x = F.pad(x.float(), (0, 0) * (x.ndim - 2) + (0, -length % _CHUNK))
        return x.unflatten(1, (-1, _CHUNK)).transpose(2, 3).transpose(0, 1).contiguous()

    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = map(in_chunks, (q, k, v, g, beta))
        q, k, beta, between, so_far = _within_chunks(q, k, g, beta)
        # A chunk writes `fresh - recall @ state`, which is linear in the state that it starts from.
        solved = _solve(k, beta * between, beta * torch.cat([v, so_far * k], dim=-1))
        fresh, recall = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
        keys = (k * between[..., -1:, :].mT).mT
        decay = so_far[..., -1:, :] * torch.eye(k.shape[-1], device=k.device)
        added, carried = (x.flatten(1, 2) for x in (keys @ fresh, decay - keys @ recall))
        states = [torch.zeros_like(added[0]) if state is None else state.flatten(0, 1)]
        for new, kept in zip(added.unbind(), carried.unbind(), strict=True):
            states.append(torch.baddbmm(new, kept, states[-1]))
        state, last = torch.stack(states[:-1]).unflatten(1, v.shape[1:3]), states[-1]
        out = so_far * (q @ state) + ((q @ k.mT) * between) @ (fresh - recall @ state)
    return out.to(dtype).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length], last.view_as(state[0])


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """All of one chunk's work at once, while it is in the cache. Tensors are [B, N, C, ...]."""
    q, k, beta, between, so_far = _within_chunks(q, k, g, beta)
    written = _solve(k, beta * between, beta * (v - so_far * (k @ state)))
    out = so_far * (q @ state) + ((q @ k.mT) * between) @ written
    return out, so_far[:, :, -1:] * state + k.mT @ (written * between[:, :, -1:].mT)


def _within_chunks(q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    """q and k normalized, beta, the decay from token j to the later token i, and from the start."""
    q, k = (
        _unit(x, scale).repeat_interleave(g.shape[-2] // x.shape[-3], dim=-3)
        for x, scale in ((q, q.shape[-1] ** -0.5), (k, 1.0))
    )
    total = g.cumsum(dim=-1)[..., None]
    return q, k, beta[..., None], (total - total.mT).tril().exp().tril(), total.exp()


def _solve(k: Tensor, weights: Tensor, right: Tensor) -> Tensor:
    system = (k @ k.mT) * weights
    return torch.linalg.solve_triangular(system, right, upper=False, unitriangular=True)


def _unit(x: Tensor, scale: float) -> Tensor:
    return x * ((x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() * scale)
