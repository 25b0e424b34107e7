"""Cross-entropy that makes logits a chunk of rows at a time.

Each chunk's gradient is taken while its logits exist, so none are stored or made twice. The
vocabulary may be split over a process group: only per-row numbers cross it.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK_LOGITS = 1 << 26  # Of 256,000 words, 262 rows: with fewer, the products wait on memory.
_CACHED_LOGITS = 1 << 19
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
        for chunk in _even_slices(len(hidden), CHUNK_LOGITS // len(weight)):
            logits = F.linear(hidden[chunk], weight, bias)  # [rows, V]
            total += _score(logits, labels[chunk], how, training)
            if grad_hidden is not None:
                grad_hidden[chunk] = logits @ weight
            if grad_bias is not None:
                grad_bias += logits.sum(dim=0, dtype=torch.float32)
            if grad_weight is not None and logits.dtype == hidden.dtype == torch.float32:
                grad_weight.addmm_(logits.T, hidden[chunk])
            elif grad_weight is not None:
                grad_weight += logits.T @ hidden[chunk]
            del logits  # Before the next chunk's are made.
        grads = (grad_hidden, grad_weight, grad_bias)
        ctx.save_for_backward(*(None if g is None else g.to(weight.dtype) for g in grads))
        ctx.scale = how.scale
        return total.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, factor = ctx.saved_tensors, grad * ctx.scale
        # It is nearly always 1. Asking spares a copy of the head, but would make a GPU's host wait.
        if not (type(factor) is Tensor and factor.is_cpu and factor == 1):
            grads = [None if g is None else g * factor for g in grads]
        return *grads, None, None, None


def _even_slices(count: int, most: int) -> list[slice]:
    pieces = -(-count // max(1, most))
    return [slice(count * at // pieces, count * (at + 1) // pieces) for at in range(pieces)]


def _score(logits: Tensor, labels: Tensor, how: ChunkedLoss, training: bool) -> Tensor:
    """The summed loss. In training, its gradient takes the place of `logits`."""
    # A CPU takes a few rows through every pass while they are in its cache. Otherwise the pieces
    # only bound the fp32 copies, and each costs kernel launches or collectives.
    cached = type(logits) is Tensor and logits.is_cpu and not how.group
    most = (_CACHED_LOGITS if cached else CHUNK_LOGITS // 2) // logits.shape[1]
    losses = []
    for rows in _even_slices(len(logits), most):
        wide = logits[rows].float()
        if how.scale != 1:
            wide.mul_(how.scale)
        losses.append(_cross_entropy(wide, labels[rows], how.cap, how.group, training))
        if training and logits.dtype != wide.dtype:
            logits[rows] = wide
    return torch.cat(losses).sum(dtype=torch.float64)


def _cross_entropy(
    logits: Tensor, labels: Tensor, cap: float, group: dist.ProcessGroup | None, training: bool
) -> Tensor:
    """Each row's loss. In training, `logits` becomes its gradient by the uncapped logits."""
    squared = None
    if cap:
        logits.div_(cap).tanh_()
        squared = logits.square() if training else None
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
    if training:
        logits.mul_(supervised / normalizer).scatter_add_(1, column, -mine.float())
    if squared is not None:
        logits.addcmul_(logits, squared, value=-1)  # The cap's slope is 1 - tanh².
    return loss
