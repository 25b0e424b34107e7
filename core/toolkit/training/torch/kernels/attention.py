"""Causal attention with a soft cap and a window, which never holds all S × S scores.

SDPA cannot soft-cap. Flex attention can, on a GPU. The plain path takes the queries in blocks.
Queries are [B, N, S, D]. Keys and values are [B, G, S, D], each shared by N / G query heads.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from toolkit.training.torch.tuning import Tuner

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

BLOCK = 256
_MASK_BLOCK = 128  # Flex attention's.
_TRIAL_LENGTH = 1024
# Inductor gives every sm8x card the A100's tiles. With wide heads they exceed the shared memory of
# all the others, and spill 8 KB of registers on the A100.
_SMALL_TILES = {
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 32,
    "fwd_num_stages": 2,
    "fwd_num_warps": 8,
    "bwd_BLOCK_M1": 16,
    "bwd_BLOCK_N1": 64,
    "bwd_BLOCK_M2": 64,
    "bwd_BLOCK_N2": 16,
    "bwd_num_stages": 2,
    "bwd_num_warps": 8,
}
_SMALLEST_TILES = {
    "fwd_BLOCK_M": 16,
    "fwd_BLOCK_N": 16,
    "fwd_num_stages": 1,
    "bwd_BLOCK_M1": 16,
    "bwd_BLOCK_N1": 16,
    "bwd_BLOCK_M2": 16,
    "bwd_BLOCK_N2": 16,
    "bwd_num_stages": 1,
}


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """`cap * tanh(x / cap)`; 0 is no cap."""
    return cap * torch.tanh(x / cap) if cap else x


class CappedAttention:
    """Causal attention whose scores are `soft_cap(scale * q·k, cap)`. Tuned: flex attention."""

    def __init__(self, scale: float, cap: float) -> None:
        self._scale, self._cap = scale, cap
        self._flex: Callable[..., Tensor] | None = None

    def over(self, length: int, window: int | None, device: torch.device) -> Attend:
        """Returns `attend(q, k, v)`. Call this outside a compiled layer, and pass that in."""
        window = min(window or length, length)
        if self._flex:
            return partial(self._flex, mask=block_mask(length, window, device))
        sizes: dict[str, Any] = {"scale": self._scale, "cap": self._cap}
        if length <= BLOCK:
            return partial(
                _attend_block, hidden=_hidden(0, length, length, window, device), **sizes
            )
        return partial(_attend_in_blocks, window=window, **sizes)

    def tune(self, tuner: Tuner, heads: int, groups: int, size: int) -> None:
        """For `heads` query heads and `groups` key heads, of `size` channels each."""
        if tuner.device.type == "cpu":
            return  # There, flex attention has no backward pass.
        options = tiles(torch.cuda.get_device_capability(tuner.device), size, tuner.dtype)
        flex = partial(_attend_flex, scale=self._scale, cap=self._cap, options=options)
        shape = _TRIAL_LENGTH, _TRIAL_LENGTH // 3, tuner.device
        # Scores large enough for the cap to matter.
        std = (max(self._cap / 4, 1) / self._scale / size**0.5) ** 0.5
        inputs = (tuner.random(1, n, shape[0], size, std=std) for n in (heads, groups, groups))
        tuned = partial(flex, mask=block_mask(*shape))
        if tuner.passes("flex attention", self.over(*shape), tuned, *inputs):
            self._flex = flex


def tiles(capability: tuple[int, int], size: int, dtype: torch.dtype) -> dict[str, int] | None:
    """Flex attention's kernel options, where Inductor's own would not fit the card."""
    if size * dtype.itemsize <= 256 or capability[0] in (9, 10):
        return None
    return _SMALLEST_TILES if capability[0] < 8 or size * dtype.itemsize > 512 else _SMALL_TILES


def block_mask(length: int, window: int, device: torch.device) -> BlockMask:
    """Build the mask from block corners. `create_block_mask` would test all S × S positions."""
    reach = torch.full((), window, device=device)  # A tensor, so that all windows share a kernel.

    def mask(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _visible(query - key, reach)

    starts, last = torch.arange(0, length, _MASK_BLOCK, device=device), _MASK_BLOCK - 1
    nearest, farthest = starts[:, None] - starts - last, starts[:, None] - starts + last
    full = (nearest >= 0) & (farthest < window) & (starts[:, None] + last < length)
    partly = (farthest >= 0) & (nearest < window) & ~full
    counts_and_indices: list[Any] = []
    for blocks in (partly[None, None].int(), full[None, None].int()):
        order = blocks.argsort(dim=-1, descending=True, stable=True)
        counts_and_indices += [blocks.sum(dim=-1, dtype=torch.int32), order.int()]
    sizes: dict[str, Any] = {"BLOCK_SIZE": _MASK_BLOCK, "seq_lengths": (length, length)}
    return BlockMask.from_kv_blocks(*counts_and_indices, **sizes, mask_mod=mask)  # type: ignore[misc]


def _visible(distance: Tensor, window: Tensor | int) -> Tensor:
    return (distance >= 0) & (distance < window)


def _attend_flex(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, cap: float, options: Any
) -> Tensor:
    # Uncompiled, it would build the whole S × S matrix.
    flex = _flex if torch.compiler.is_compiling() else _compiled_flex()
    return flex(q, k, v, mask, scale, cap, options)


def _flex(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, cap: float, options: Any
) -> Any:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return soft_cap(score, cap)

    return flex_attention(q, k, v, capped, mask, scale, enable_gqa=True, kernel_options=options)


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    return Tuner.compile_whole(_flex)


def _hidden(offset: int, queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """[queries, keys], True where masked. The first query is `offset` after the first key."""
    positions = torch.arange(max(keys, offset + queries), device=device)
    return ~_visible(positions[offset : offset + queries, None] - positions[:keys], window)


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, scale: float, cap: float
) -> Tensor:
    weights, _ = _weights(_as_rows(q, k), k, hidden, scale, cap)
    return (weights.to(v.dtype) @ v).reshape(q.shape)


def _as_rows(q: Tensor, k: Tensor) -> Tensor:
    """[B, G, N/G × queries, D]: a group's heads become rows, so keys are never repeated."""
    return q.reshape(*k.shape[:2], -1, q.shape[-1])


def _weights(
    rows: Tensor, k: Tensor, hidden: Tensor, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """The softmax and the capped scores, in fp32."""
    scores = soft_cap((rows @ k.mT).float() * scale, cap)
    masked = scores.unflatten(2, (-1, len(hidden))).masked_fill(hidden, -torch.inf)
    return masked.softmax(dim=-1).flatten(2, 3), scores


def _blocks(
    length: int, window: int, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block of queries: its slice, the slice of keys that it sees, and its mask.

    The largest comes first, so that each fits in the memory that the one before it freed.
    """
    for start in reversed(range(0, length, BLOCK)):
        first, stop = max(0, start - window + 1), min(start + BLOCK, length)
        hidden = _hidden(start - first, stop - start, stop - first, window, device)
        yield slice(start, stop), slice(first, stop), hidden


def _attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, window: int, scale: float, cap: float
) -> Tensor:
    attend = _opaque if torch.compiler.is_compiling() else _Blocks.apply
    return attend(q, k, v, window, scale, cap)


def _forward(q: Tensor, k: Tensor, v: Tensor, window: int, scale: float, cap: float) -> Tensor:
    out = torch.empty_like(q)
    for at, keys, hidden in _blocks(q.shape[2], window, q.device):
        out[:, :, at] = _attend_block(q[:, :, at], k[:, :, keys], v[:, :, keys], hidden, scale, cap)
    return out


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float, cap: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Recomputes each block's scores, since saving them would take S × S memory."""
    grad_q = torch.empty_like(q)
    grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
    for at, keys, hidden in _blocks(q.shape[2], window, q.device):
        rows, upstream = _as_rows(q[:, :, at], k), _as_rows(grad[:, :, at], k)
        weights, scores = _weights(rows, k[:, :, keys], hidden, scale, cap)
        grad_v[:, :, keys] += weights.to(v.dtype).mT @ upstream
        slope = (upstream @ v[:, :, keys].mT).float().mul_(weights)
        slope.addcmul_(weights, slope.sum(dim=-1, keepdim=True), value=-1)
        if cap:
            slope.addcmul_(slope, scores.square_(), value=-(cap**-2))  # 1 - tanh².
        slope = slope.mul_(scale).to(q.dtype)
        grad_q[:, :, at] = (slope @ k[:, :, keys]).view(*q.shape[:2], -1, q.shape[-1])
        grad_k[:, :, keys] += slope.mT @ rows
        del weights, scores, slope  # Before the next block's are made.
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


class _Blocks(torch.autograd.Function):
    forward = staticmethod(_forward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.sizes = inputs[3:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None


# The same functions as custom ops, so that torch.compile does not trace and unroll their loops.
_opaque = torch.library.custom_op("toolkit::attend_in_blocks", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("toolkit::attention_grad", _backward, mutates_args=())
_opaque.register_fake(lambda q, *_: torch.empty_like(q))
_opaque_backward.register_fake(lambda _, *inputs: tuple(map(torch.empty_like, inputs[:3])))
_opaque.register_autograd(
    lambda ctx, grad: (*_opaque_backward(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None),
    setup_context=_Blocks.setup_context,
)
