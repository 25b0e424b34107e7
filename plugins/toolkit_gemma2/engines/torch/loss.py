"""Soft-capped cross-entropy that makes logits a chunk of rows at a time.

Each chunk's gradient is taken while its logits exist, so none are stored or made twice. The
vocabulary may be split over a process group: only per-row numbers cross it.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from toolkit_gemma2.samples import IGNORED

CHUNK_LOGITS = 1 << 25  # 128 MiB in fp32.


class ChunkedLoss(nn.Module):
    """With a `group`, `weight` is this worker's rows, and the gradient of `hidden` its share."""

    def __init__(self, cap: float, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.cap, self.group = cap, group

    def forward(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """hidden [B, S, H], weight [V, H] and labels [B, S] give the summed loss, in fp32."""
        rows = hidden.flatten(0, -2), weight, labels.flatten()
        return _Loss.apply(*rows, self.cap, self.group, torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        cap: float,
        group: dist.ProcessGroup | None,
        training: bool,
    ) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=hidden.device)
        if training:
            grad_hidden = torch.empty_like(hidden)
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        rows = max(1, CHUNK_LOGITS // len(weight))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = (hidden[chunk] @ weight.T).float()  # [rows, V]
            loss, grad_logits = _cross_entropy(logits, labels[chunk], cap, group, training)
            total += loss.sum(dtype=torch.float64)
            if grad_logits is not None:
                grad_logits = grad_logits.to(weight.dtype)
                grad_hidden[chunk] = grad_logits @ weight
                grad_weight += grad_logits.T @ hidden[chunk]
        if training:
            ctx.save_for_backward(grad_hidden, grad_weight.to(weight.dtype))
        return total.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad, grad_weight * grad, None, None, None, None


def _cross_entropy(
    logits: Tensor, labels: Tensor, cap: float, group: dist.ProcessGroup | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, and its gradient by the uncapped logits. Overwrites `logits`."""
    slope = None
    if cap:
        logits.div_(cap).tanh_()
        slope = logits.square().neg_().add_(1) if training else None  # Of cap × tanh(x / cap).
        logits.mul_(cap)
    peak = logits.amax(dim=1, keepdim=True)
    if group:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    logits.sub_(peak)

    vocabulary = logits.shape[1]
    column = labels[:, None] - (group.rank() * vocabulary if group else 0)
    mine = (column >= 0) & (column < vocabulary)
    column = column.clamp(0, vocabulary - 1)
    target = logits.gather(1, column) * mine
    sums = torch.stack([target, logits.exp_().sum(dim=1, keepdim=True)])
    if group:
        dist.all_reduce(sums, group=group)
    target, normalizer = sums
    supervised = (labels != IGNORED)[:, None]
    loss = (normalizer.log() - target) * supervised
    if not training:
        return loss, None
    grad = logits.mul_(supervised / normalizer).scatter_add_(1, column, -mine.float())
    return loss, grad if slope is None else grad.mul_(slope)
