"""Attention over `Branches`: a token sees the tokens before it in its node, and its ancestors'.

Queries are this pass's, [T, N, D]. Keys and values are the past's and then this pass's, [K, G, D].
Only those are saved for the backward pass, and no copy of a prefix for each branch.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit_sft.engine.branches import Branches
from toolkit_sft.planning.fast_path import WIDENED_LENGTH

_QUERIES = 256  # In a block whose scores are held.
_HIDDEN = -1e30  # Finite, since a query may see none of a block's keys.
_GATHERED = 4  # The keys that one call may gather, as a multiple of all the keys.
_aten = torch.ops.aten


class Scores(NamedTuple):
    scale: float
    cap: float
    window: int | None


def attend(batch: Branches, scores: Scores, has_varlen: bool, *qkv: Tensor) -> Tensor:
    is_plain = bool(scores.cap or scores.window or not batch.on_cpu)
    key = "varlen" if has_varlen else (is_plain, scores.window)
    if key not in batch.memo:
        parts = _gathers(batch) if has_varlen else _blocks(batch, is_plain, scores.window)
        batch.memo[key] = [*parts]
    with torch.autocast(qkv[0].device.type, enabled=False):
        return (_Gathered if has_varlen else _InBlocks).apply(batch.memo[key], scores, *qkv)


class _Block(NamedTuple):
    """Some queries, and some of one node's keys."""

    queries: slice
    keys: slice
    is_causal: bool
    positions: tuple[Tensor, Tensor] | None
    """The queries' and the keys', if the scores are to be computed in plain operations."""


def _blocks(batch: Branches, is_plain: bool, window: int | None) -> Iterator[_Block]:
    """A node's keys meet its own queries, and then those of all its descendants at once."""
    first, runs = batch.starts[batch.own.start], dict[int, list[range]]()
    for node in batch.own:
        own = batch.places(node)
        for ancestor in batch.path(node)[:-1]:
            seen = runs.setdefault(ancestor, [])
            follows = seen and seen[-1].stop == own.start
            seen.append(range(seen.pop().start, own.stop) if follows else own)
    meetings = [(batch.places(node), node, True) for node in batch.own]
    meetings += [(run, node, False) for node, seen in runs.items() for run in seen]
    on_host = np.concatenate(batch.spans)
    positions = batch.index(on_host) if is_plain else None
    for run, node, is_causal in meetings:
        keys, size = batch.places(node), _QUERIES if is_plain else len(run)
        for start in run[::size]:
            stop = min(start + size, run.stop)
            low, high = keys.start, min(keys.stop, stop)
            if window:
                low += max(0, on_host[start:stop].min() - window + 1 - batch.spans[node].start)
            if low < high:
                at = None if positions is None else (positions[start:stop], positions[low:high])
                yield _Block(slice(start - first, stop - first), slice(low, high), is_causal, at)


class _InBlocks(torch.autograd.Function):
    """Blocks are merged by their log-sum-exps. Given the merged one, their gradients just add."""

    @staticmethod
    def forward(ctx: Any, blocks: list[_Block], scores: Scores, *qkv: Tensor) -> Tensor:
        q = qkv[0]
        out = torch.zeros_like(q, dtype=torch.float32)
        lse = out.new_full((*q.shape[:2], 1), _HIDDEN)
        for block in blocks:
            part, own = _forward(block, scores, *_parts(block, *qkv))
            total = torch.logaddexp(lse[block.queries], own)
            out[block.queries].lerp_(part.float(), (own - total).exp_())
            lse[block.queries] = total
        out = out.to(q.dtype)
        ctx.save_for_backward(*qkv, out, lse)
        ctx.blocks, ctx.scores = blocks, scores
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, out, lse = ctx.saved_tensors
        sums = [torch.zeros_like(x, dtype=torch.float32) for x in qkv]
        for block in ctx.blocks:
            of_queries = (x[block.queries] for x in (grad, out, lse))
            found = _backward(block, ctx.scores, *_parts(block, *qkv), *of_queries)
            for total, part in zip(_parts(block, *sums), found, strict=True):
                total += part
        return None, None, *(total.to(out.dtype) for total in sums)


def _parts(block: _Block, *qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return qkv[0][block.queries], qkv[1][block.keys], qkv[2][block.keys]


def _forward(
    block: _Block, scores: Scores, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """The output [T, N, D] and the log-sum-exp [T, N, 1], over this block's keys alone."""
    if block.positions is None:
        flash = _aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = flash(*_for_the_cpu(q, k, v), 0.0, block.is_causal, scale=scores.scale)
        return out[0].transpose(0, 1), lse[0].T[..., None]
    logits = _logits(block.positions, scores, q, k)
    lse = logits.logsumexp(dim=-1, keepdim=True)
    out = logits.sub_(lse).exp_().to(v.dtype) @ v.transpose(0, 1)
    return _by_token(out, q), _by_token(lse, q)


def _backward(block: _Block, scores: Scores, *tensors: Tensor) -> list[Tensor]:
    q, k, v, grad, out, lse = tensors
    if block.positions is None:
        # The kernel gives each thread whole key heads, so a few would leave threads idle.
        groups, is_long = k.shape[1], len(q) * len(k) > _QUERIES**2
        copies = q.shape[1] // groups if is_long and groups % torch.get_num_threads() else 1
        k, v = (x.repeat_interleave(copies, dim=1) for x in (k, v))
        *qkv, grad, out = _for_the_cpu(q, k, v, grad, out)
        flash = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        inputs = grad, *qkv, out, lse[..., 0].T[None]
        found = flash(*inputs, 0.0, block.is_causal, scale=scores.scale)
        of_q, *of_keys = (x[0].transpose(0, 1) for x in found)
        return [of_q, *(x.unflatten(1, (groups, -1)).sum(dim=2) for x in of_keys)]
    logits, upstream = _logits(block.positions, scores, q, k), _by_group(grad, k)
    weights = (logits - _by_group(lse, k)).exp_()
    mean = _by_group((grad.float() * out).sum(dim=-1, keepdim=True), k)
    slope = (upstream @ v.permute(1, 2, 0)).float().sub_(mean).mul_(weights)
    if scores.cap:  # 1 - tanh².
        slope.addcmul_(slope, logits.clamp_(min=-scores.cap).square_(), value=-(scores.cap**-2))
    slope = slope.mul_(scores.scale).to(q.dtype)
    of_keys = [slope.mT @ _by_group(q, k), weights.to(v.dtype).mT @ upstream]
    return [_by_token(slope @ k.transpose(0, 1), q), *(x.transpose(0, 1) for x in of_keys)]


def _for_the_cpu(*tensors: Tensor) -> list[Tensor]:
    """[1, N, S, D]. Few keys do not repay the kernels that oneDNN builds for a 16-bit length."""
    dtype = torch.float32 if len(tensors[1]) <= WIDENED_LENGTH else tensors[0].dtype
    return [x.to(dtype).contiguous().transpose(0, 1)[None] for x in tensors]


def _logits(positions: tuple[Tensor, Tensor], scores: Scores, q: Tensor, k: Tensor) -> Tensor:
    """[G, N/G × T, K], in fp32."""
    if q.dtype == torch.float16:  # Qwen2's products of queries and keys overflow it.
        q, k = q.float(), k.float()
    logits = (_by_group(q, k) @ k.permute(1, 2, 0)).float().mul_(scores.scale)
    if scores.cap:
        logits.div_(scores.cap).tanh_().mul_(scores.cap)
    distance = positions[0][:, None] - positions[1]
    hidden = (distance < 0) | (distance >= scores.window) if scores.window else distance < 0
    return logits.unflatten(1, (-1, len(q))).masked_fill_(hidden, _HIDDEN).flatten(1, 2)


def _by_group(x: Tensor, k: Tensor) -> Tensor:
    """[T, N, ...] to [G, N/G × T, ...], so that keys are never repeated."""
    return x.transpose(0, 1).reshape(k.shape[1], -1, x.shape[-1])


def _by_token(x: Tensor, q: Tensor) -> Tensor:
    return x.view(q.shape[1], len(q), -1).transpose(0, 1)


class _Gather(NamedTuple):
    """Some nodes' queries, and for each node the keys of its whole path."""

    queries: slice
    keys: Tensor
    sizes: tuple[Tensor, Tensor, int, int]
    """Where each node's queries start, where its keys do, and the most of each."""


def _gathers(batch: Branches) -> Iterator[_Gather]:
    groups: list[list[int]] = []
    room = 0
    for node in batch.own:
        if (count := batch.spans[node].stop) > room:
            groups.append([])
            room = _GATHERED * batch.starts[-1]
        groups[-1].append(node)
        room -= count
    first = batch.starts[batch.own.start]
    for group in groups:
        places = (batch.places(at) for node in group for at in batch.path(node))
        keys = np.concatenate([np.arange(run.start, run.stop) for run in places])
        counts = [len(batch.spans[n]) for n in group], [batch.spans[n].stop for n in group]
        starts = [batch.index(np.cumsum([0, *each]), np.int32) for each in counts]
        queries = slice(batch.starts[group[0]] - first, batch.starts[group[-1] + 1] - first)
        sizes = starts[0], starts[1], max(counts[0]), max(counts[1])
        yield _Gather(queries, batch.index(keys), sizes)


class _Gathered(torch.autograd.Function):
    """torch's flash attention, whose causal mask lines the last query up with the last key."""

    @staticmethod
    def forward(ctx: Any, gathers: list[_Gather], scores: Scores, *qkv: Tensor) -> Tensor:
        ctx.gathers, ctx.options = gathers, {"scale": scores.scale}
        if scores.window:
            ctx.options |= {"window_size_left": scores.window - 1, "window_size_right": 0}
        flash, outs, saved = _aten._flash_attention_forward, [], []
        for each in gathers:
            out, *rest = flash(*_gathered(each, *qkv), *each.sizes, 0.0, True, False, **ctx.options)
            outs.append(out)
            saved += rest[:3]  # The log-sum-exp, and two tensors for dropout.
        out = torch.cat(outs) if outs[1:] else outs[0]
        ctx.save_for_backward(*qkv, out, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *saved = ctx.saved_tensors
        sums, of_queries = [torch.zeros_like(x, dtype=torch.float32) for x in (k, v)], []
        for at, each in enumerate(ctx.gathers):
            lse, *states = saved[3 * at : 3 * at + 3]
            inputs = grad[each.queries].contiguous(), *_gathered(each, q, k, v), out[each.queries]
            flash = _aten._flash_attention_backward
            own, *parts = flash(*inputs, lse, *each.sizes, 0.0, True, *states, **ctx.options)
            of_queries.append(own)
            for total, part in zip(sums, parts, strict=True):
                total.index_add_(0, each.keys, part.float())
        own = torch.cat(of_queries) if of_queries[1:] else of_queries[0]
        return None, None, own, *(total.to(k.dtype) for total in sums)


def _gathered(gather: _Gather, *qkv: Tensor) -> list[Tensor]:
    return [qkv[0][gather.queries], *(x.index_select(0, gather.keys) for x in qkv[1:])]
