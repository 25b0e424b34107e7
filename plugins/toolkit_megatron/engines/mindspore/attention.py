"""Causal attention with a soft-cap and a window, which never holds all S × S scores.

Flash attention cannot soft-cap, so both CPU and Ascend process one block of queries at a time.
Queries are [B, G, R, S, D]. Keys and values are [B, G, S, D], each shared by R query heads.
"""

from collections.abc import Iterator

import mindspore as ms
from mindspore import Tensor, nn, ops

from toolkit_megatron.engines.mindspore import cpu


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """`cap × tanh(x / cap)`. A cap of 0 is none."""
    tanh = cpu.tanh if ms.get_current_device().device_target == "CPU" else ops.tanh
    return tanh(x * (1 / cap)) * cap if cap else x


def soft_cap_backward(grad: Tensor, capped: Tensor, cap: float) -> Tensor:
    """The gradient of `soft_cap`'s input, given its output and that output's gradient."""
    return grad * (capped * capped * -(cap**-2) + 1) if cap else grad


BLOCK = 512
_HIDDEN = -1e30  # Added to a score that must get no weight.

_product = ops.BatchMatMul()
_product_by_rows = ops.BatchMatMul(transpose_b=True)  # a @ b.T
_product_by_columns = ops.BatchMatMul(transpose_a=True)  # a.T @ b


class BlockedAttention(nn.Cell):
    def __init__(self, scale: float, cap: float, window: int | None) -> None:
        super().__init__()
        self.scale, self.cap, self.window = scale, cap, window

    def construct(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        blocks = []
        for rows, keys in self._spans(k.shape[2]):
            _, weights = self._weigh(q, k, rows, keys)
            blocks.append(_unfold(_product(weights.astype(v.dtype), v[:, :, keys]), q))
        return ops.cat(blocks, 3)

    def bprop(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Recomputes each block's scores, since keeping them would take S × S memory."""
        grad_q = []
        grad_k, grad_v = ops.zeros(k.shape), ops.zeros(v.shape)  # Summed in fp32.
        for rows, keys in self._spans(k.shape[2]):
            scores, weights = self._weigh(q, k, rows, keys)
            grad_out = _fold(grad, rows)
            grad_v[:, :, keys] += _product_by_columns(weights.astype(v.dtype), grad_out).float()
            # Through the softmax: each weight's gradient, less the row's weighted mean of them.
            grad_weights = _product_by_rows(grad_out, v[:, :, keys]).float()
            grad_scores = weights * (grad_weights - ops.sum(weights * grad_weights, -1, True))
            grad_scores = soft_cap_backward(grad_scores, scores, self.cap) * self.scale
            grad_scores = grad_scores.astype(q.dtype)
            grad_q.append(_unfold(_product(grad_scores, k[:, :, keys]), q))
            grad_k[:, :, keys] += _product_by_columns(grad_scores, _fold(q, rows)).float()
        return ops.cat(grad_q, 3), grad_k.astype(k.dtype), grad_v.astype(v.dtype)

    def _spans(self, length: int) -> Iterator[tuple[slice, slice]]:
        """Each block of queries, and the keys that it sees."""
        for start in range(0, length, BLOCK):
            end = min(start + BLOCK, length)
            yield slice(start, end), slice(max(0, start - (self.window or length) + 1), end)

    def _weigh(self, q: Tensor, k: Tensor, rows: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """One block's capped scores and their softmax, each [B, G, R × rows, keys] in fp32."""
        scores = _product_by_rows(_fold(q, rows), k[:, :, keys]).float()
        scores = soft_cap(scores * self.scale, self.cap)
        behind = ops.arange(rows.start, rows.stop)[:, None] - ops.arange(keys.start, keys.stop)
        unseen = ops.logical_or(behind < 0, behind >= (self.window or k.shape[2]))
        mask = ops.tile(unseen.float() * _HIDDEN, (q.shape[2], 1))
        return scores, ops.softmax(scores + mask, -1)


def _fold(x: Tensor, rows: slice) -> Tensor:
    """The query heads of a group become extra rows, so keys and values are never repeated."""
    batch, groups, _, _, size = x.shape
    return x[:, :, :, rows].reshape(batch, groups, -1, size)


def _unfold(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(*like.shape[:3], -1, like.shape[4])
