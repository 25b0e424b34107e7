"""Causal attention with a soft-cap and a window, which never holds all S × S scores.

Plain SDPA cannot soft-cap. `flex_attention` can, but has no backward pass on the CPU.
Queries are [B, N, S, D]. Keys and values are [B, G, S, D], each shared by N / G query heads.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

BLOCK = 256


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def visible(query: Tensor, key: Tensor, window: Tensor | int | None) -> Tensor:
    causal = query >= key
    return causal if window is None else causal & (query - key < window)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float, window: int | None) -> Tensor:
    return (attend_flex if q.is_cuda else attend_in_blocks)(q, k, v, scale, cap, window)


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float, window: int | None
) -> Tensor:
    block = partial(_attend_block, scale=scale, cap=cap, window=window)
    return block(q, k, v, 0) if q.shape[2] <= BLOCK else _Blocks.apply(q, k, v, block, window)


class _Blocks(torch.autograd.Function):
    """The backward pass makes each block's scores again. Kept, they would add up to all S × S."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, block: Callable[..., Tensor], window: int | None
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.block, ctx.window = block, window
        out = torch.empty_like(q)
        for rows, keys in _spans(q.shape[2], window):
            offset = rows.start - keys.start
            out[:, :, rows] = block(q[:, :, rows], k[:, :, keys], v[:, :, keys], offset)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
        for rows, keys in _spans(grad.shape[2], ctx.window):
            spans = (rows, keys, keys)
            parts = [
                x[:, :, s].detach().requires_grad_() for x, s in zip(inputs, spans, strict=True)
            ]
            with torch.enable_grad():
                out = ctx.block(*parts, rows.start - keys.start)
            shares = torch.autograd.grad(out, parts, grad[:, :, rows])
            for total, span, share in zip(totals, spans, shares, strict=True):
                total[:, :, span] += share
        return *(total.to(grad.dtype) for total in totals), None, None


def _spans(length: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Each block of queries, and the keys that it sees.

    The largest comes first, so that each fits in the memory that the one before it freed.
    """
    for start in reversed(range(0, length, BLOCK)):
        first_key = 0 if window is None else max(0, start - window + 1)
        yield slice(start, start + BLOCK), slice(first_key, start + BLOCK)


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, offset: int, scale: float, cap: float, window: int | None
) -> Tensor:
    """The first query stands `offset` positions after the first key."""
    batch, _, queries, size = q.shape
    groups, keys = k.shape[1:3]
    # The query heads of a group become extra rows, so keys and values are never repeated.
    scores = q.reshape(batch, groups, -1, size) @ k.mT  # [B, G, N/G × queries, keys]
    scores = soft_cap(scores.float() * scale, cap).unflatten(2, (-1, queries))
    positions = torch.arange(max(keys, offset + queries), device=q.device)
    seen = visible(positions[offset : offset + queries, None], positions[:keys], window)
    weights = scores.masked_fill(~seen, -torch.inf).softmax(dim=-1).to(v.dtype)
    return (weights.flatten(2, 3) @ v).reshape(q.shape)


def attend_flex(
    q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float, window: int | None
) -> Tensor:
    return _compiled(flex_attention)(
        *(q, k, v),
        score_mod=_capping(cap) if cap else None,
        block_mask=_block_mask(q.shape[2], window, q.device),
        scale=scale,
        enable_gqa=True,
    )


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Uncompiled, both functions build the whole S × S matrix. fullgraph forbids that fallback.
    return torch.compile(function, dynamic=False, fullgraph=True)


@cache
def _capping(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: soft_cap(score, cap)


@cache
def _block_mask(length: int, window: int | None, device: torch.device) -> BlockMask:
    # One function for both kinds of layer, so that they share one compiled kernel.
    reach = torch.tensor(window or length, device=device)

    def mask(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return visible(query, key, reach)

    return _compiled(create_block_mask)(mask, None, None, length, length, device)
