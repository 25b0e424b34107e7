"""Causal attention with a soft cap, a window and documents, which never holds all S × S scores.

SDPA takes the case that has none of them. Flex attention takes any other, on a GPU. The plain path
takes the queries in blocks. Queries are [B, N, Q, D], and may be only some of the sequence's. Keys
and values are [B, G, S, D], each shared by N / G query heads.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from toolkit.training.torch.tuning import Tuner

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

BLOCK = 256
_MASK_BLOCK = 128  # Flex attention's.
_TRIAL_LENGTH = 1024
_WIDEST_FLASH_HEAD = 256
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
    """Causal attention with scores `soft_cap(scale * q·k, cap)`. Tuned: SDPA, flex attention."""

    def __init__(self, scale: float, cap: float) -> None:
        self._scale, self._cap = scale, cap
        self._flex: Callable[..., Tensor] | None = None
        self._has_flash = False

    def over(
        self,
        length: int,
        window: int | None,
        device: torch.device,
        *,
        spans: Sequence[range] | None = None,
        starts: Tensor | None = None,
    ) -> Attend:
        """Returns `attend(q, k, v)`. Call this outside a compiled layer, and pass that in.

        `spans` are the queries' positions, if not all `length`. `starts` [B, Q] is the first
        position that each query may see, such as its document's.
        """
        window, spans = min(window or length, length), [*(spans or [range(length)])]
        is_causal = window == length and spans == [range(length)] and starts is None
        if is_causal and not self._cap and (self._has_flash or device.type == "cpu"):
            return partial(_attend_flash, scale=self._scale)
        if self._flex:
            return partial(self._flex, mask=block_mask(length, window, device, spans, starts))
        sizes: dict[str, Any] = {"scale": self._scale, "cap": self._cap}
        if length <= BLOCK:
            hidden = _hidden(_places(spans, device), range(length), window, starts)
            return partial(_attend_block, hidden=hidden, **sizes)
        ends = [end for span in spans for end in (span.start, span.stop)]
        return partial(_attend_in_blocks, starts=starts, ends=ends, window=window, **sizes)

    def tune(
        self,
        tuner: Tuner,
        heads: int,
        groups: int,
        size: int,
        *,
        windows: bool = True,
        pieces: bool = False,
    ) -> None:
        """For `heads` query heads and `groups` key heads, of `size` channels each.

        `windows` and `pieces` say whether `over` will get a window, and `spans` or `starts`.
        """
        if tuner.device.type == "cpu":
            return  # There, flex attention has no backward pass.
        length, capability = _TRIAL_LENGTH, torch.cuda.get_device_capability(tuner.device)
        # Scores large enough for the cap to matter.
        std = (max(self._cap / 4, 1) / self._scale / size**0.5) ** 0.5
        q, k, v = (tuner.random(1, n, length, size, std=std) for n in (heads, groups, groups))
        # Without its flash kernel, SDPA may hold all the scores of grouped heads.
        fits = capability[0] >= 8 and tuner.dtype.itemsize == 2 and size <= _WIDEST_FLASH_HEAD
        if tuner.agreed(fits and not (self._cap or pieces)):
            ways = self.over(length, None, tuner.device), partial(_attend_flash, scale=self._scale)
            self._has_flash = tuner.passes("flash attention", *ways, q, k, v)
            if self._has_flash and not windows:
                return
        options = tiles(capability, size, tuner.dtype)
        flex = partial(_attend_flex, scale=self._scale, cap=self._cap, options=options)
        shape, cuts = (length, length // 3, tuner.device), dict[str, Any]()
        if pieces:
            spans = [range(length // 4), range(length - length // 4, length)]
            cuts = {"spans": spans, "starts": _places(spans, tuner.device)[None] // 200 * 200}
            q = tuner.random(1, heads, length // 2, size, std=std)
        tuned = partial(flex, mask=block_mask(*shape, **cuts))
        if tuner.passes("flex attention", self.over(*shape, **cuts), tuned, q, k, v):
            self._flex = flex


def tiles(capability: tuple[int, int], size: int, dtype: torch.dtype) -> dict[str, int] | None:
    """Flex attention's kernel options, where Inductor's own would not fit the card."""
    if size * dtype.itemsize <= 256 or capability[0] in (9, 10):
        return None
    return _SMALLEST_TILES if capability[0] < 8 or size * dtype.itemsize > 512 else _SMALL_TILES


def block_mask(
    length: int,
    window: int,
    device: torch.device,
    spans: Sequence[range] | None = None,
    starts: Tensor | None = None,
) -> BlockMask:
    """Build the mask from block corners. `create_block_mask` would test all Q × S positions."""
    spans = [*(spans or [range(length)])]
    places = _places(spans, device)
    count, rows = len(places), torch.arange(0, len(places), _MASK_BLOCK, device=device)
    # Each query sees the keys from `first` to `last`. The final one is repeated to fill its block.
    filled = torch.arange(len(rows) * _MASK_BLOCK, device=device).clamp(max=count - 1)
    last = places[filled].int()
    first = (last - window + 1)[None]
    first = first if starts is None else first.maximum(starts[:, filled].int())
    reach = torch.full((), window, device=device)  # A tensor, so that all windows share a kernel.

    def by_distance(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query - key >= 0) & (query - key < reach)

    def by_place(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= last[query]) & (key > last[query] - reach)

    def by_document(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= last[query]) & (key >= first[batch, query])

    mask = by_distance if spans == [range(length)] else by_place
    firsts, lasts = (ends.unflatten(-1, (-1, 1, _MASK_BLOCK)) for ends in (first, last))
    lowest = torch.arange(0, length, _MASK_BLOCK, device=device)  # Each block's first key.
    highest = lowest + _MASK_BLOCK - 1
    full = (lowest >= firsts.amax(-1)) & (highest <= lasts.amin(-1))
    full &= rows[:, None] + _MASK_BLOCK <= count
    partly = (highest >= firsts.amin(-1)) & (lowest <= lasts.amax(-1)) & ~full
    counts_and_indices: list[Any] = []
    for blocks in (partly[:, None].int(), full[:, None].int()):
        order = blocks.argsort(dim=-1, descending=True, stable=True)
        counts_and_indices += [blocks.sum(dim=-1, dtype=torch.int32), order.int()]
    sizes: dict[str, Any] = {"BLOCK_SIZE": _MASK_BLOCK, "seq_lengths": (count, length)}
    sizes["mask_mod"] = mask if starts is None else by_document
    return BlockMask.from_kv_blocks(*counts_and_indices, **sizes)


def _places(spans: Sequence[range], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop, device=device) for span in spans])


def _attend_flash(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)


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


def _hidden(places: Tensor, keys: range, window: int, starts: Tensor | None) -> Tensor:
    """True where masked: [queries, keys], or with `starts`, [B, 1, 1, queries, keys]."""
    seen = torch.arange(keys.start, keys.stop, device=places.device)
    hidden = (seen > places[:, None]) | (seen <= places[:, None] - window)
    return hidden if starts is None else hidden | (seen < starts[:, None, None, :, None])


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
    masked = scores.unflatten(2, (-1, hidden.shape[-2])).masked_fill(hidden, -torch.inf)
    return masked.softmax(dim=-1).flatten(2, 3), scores


def _blocks(
    starts: Tensor | None, ends: list[int], window: int, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block of queries: its slice, the slice of keys that it sees, and its mask.

    `ends` has each span's start and stop. The largest block comes first, so that each fits in the
    memory that the one before it freed.
    """
    spans = map(range, ends[::2], ends[1::2])
    blocks = [span[at : at + BLOCK] for span in spans for at in range(0, len(span), BLOCK)]
    stop = sum(map(len, blocks))
    for block in reversed(blocks):
        at = slice(stop - len(block), stop)
        keys, stop = range(max(0, block.start - window + 1), block.stop), at.start
        own = None if starts is None else starts[:, at]
        yield at, slice(keys.start, keys.stop), _hidden(_places([block], device), keys, window, own)


def _attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, **how: Any) -> Tensor:
    attend = _opaque if torch.compiler.is_compiling() else _Blocks.apply
    return attend(q, k, v, how["starts"], how["ends"], how["window"], how["scale"], how["cap"])


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    ends: list[int],
    window: int,
    scale: float,
    cap: float,
) -> Tensor:
    out = torch.empty_like(q)
    for at, keys, hidden in _blocks(starts, ends, window, q.device):
        out[:, :, at] = _attend_block(q[:, :, at], k[:, :, keys], v[:, :, keys], hidden, scale, cap)
    return out


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    ends: list[int],
    window: int,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Recomputes each block's scores, since saving them would take S × S memory."""
    grad_q = torch.empty_like(q)
    grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
    for at, keys, hidden in _blocks(starts, ends, window, q.device):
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
        ctx.save_for_backward(*inputs[:4])
        ctx.sizes = inputs[4:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors, *ctx.sizes), *[None] * 5


# The same functions as custom ops, so that torch.compile does not trace and unroll their loops.
_opaque = torch.library.custom_op("toolkit::attend_in_blocks", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("toolkit::attention_grad", _backward, mutates_args=())
_opaque.register_fake(lambda q, *_: torch.empty_like(q))
_opaque_backward.register_fake(lambda _, *inputs: tuple(map(torch.empty_like, inputs[:3])))
_opaque.register_autograd(
    lambda ctx, grad: (*_opaque_backward(grad, *ctx.saved_tensors, *ctx.sizes), *[None] * 5),
    setup_context=_Blocks.setup_context,
)
