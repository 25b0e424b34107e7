"""Cross-entropy that makes logits a chunk of rows at a time.

Each chunk's gradient is taken while its logits exist, so none are stored or made twice. The
vocabulary may be split over a process group: only per-row numbers cross it.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK_LOGITS = 1 << 25  # 128 MiB in fp32.
IGNORED = -100


class ChunkedLoss(nn.Module):
    """The loss of the logits `cap * tanh(scale * (hidden @ weight.T + bias) / cap)`; 0 is no cap.

    With a `group`, `weight` is this worker's rows, and the gradient of `hidden` its share.
    """

    def __init__(
        self, cap: float = 0.0, group: dist.ProcessGroup | None = None, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.cap, self.group, self.scale = cap, group, scale

    def forward(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """hidden [..., H], weight [V, H] and labels [...] give the sum in fp32. -100 is skipped."""
        rows = hidden.flatten(0, -2), weight, bias, labels.flatten()
        return _Loss.apply(*rows, self, torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        how: ChunkedLoss,
        training: bool,
    ) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=hidden.device)
        grad_hidden = torch.empty_like(hidden) if training else None
        # A frozen head's gradient would be the largest tensor here.
        grad_weight, grad_bias = (
            torch.zeros_like(tensor, dtype=torch.float32)
            if training and tensor is not None and tensor.requires_grad
            else None
            for tensor in (weight, bias)
        )
        rows = max(1, CHUNK_LOGITS // len(weight))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = F.linear(hidden[chunk], weight, bias).float()  # [rows, V]
            if how.scale != 1:
                logits.mul_(how.scale)
            loss, grad_logits = _cross_entropy(logits, labels[chunk], how.cap, how.group, training)
            total += loss.sum(dtype=torch.float64)
            if grad_logits is None or grad_hidden is None:
                continue
            if grad_bias is not None:
                grad_bias += grad_logits.sum(dim=0)
            grad_logits = grad_logits.to(weight.dtype)
            grad_hidden[chunk] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[chunk]
        grads = (grad_hidden, grad_weight, grad_bias)
        ctx.save_for_backward(*(None if g is None else g.to(weight.dtype) for g in grads))
        ctx.scale = how.scale
        return total.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad * ctx.scale
        return *(None if g is None else g * factor for g in ctx.saved_tensors), None, None, None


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
