"""Cross-entropy that computes the logits a chunk of rows at a time.

Each chunk's gradient is computed in the forward pass, so logits are never stored or recomputed. The
vocabulary may be sharded over a process group, which then exchanges only per-row statistics.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._guards import active_fake_mode

from toolkit.training.torch.kernels.attention import soft_cap
from toolkit.training.torch.tuning import Tuner

CHUNK_LOGITS = 1 << 26  # 262 rows of a 256,000 vocabulary. Fewer would be memory-bound.
GPU_CHUNK_LOGITS = 1 << 29  # Each chunk reads and writes the head's whole fp32 gradient.
WIDENED_LOGITS = 1 << 25  # The most that the unfused path holds in fp32.
_CACHED_LOGITS, _SLAB_ELEMENTS = 1 << 19, 1 << 21
_FP16_BOOST = 1024.0  # Keeps a rare token's gradient out of fp16's subnormal range.
_TRIAL_ROWS, _TRIAL_WIDTH = 201, 64
IGNORED = -100
_ONEDNN_VOCABULARY = 1 << 15  # Below it, the head is a small part of a step.

Product = Callable[[Tensor, Tensor], Tensor]


class ChunkedLoss(nn.Module):
    """The loss of the logits `cap * tanh(scale * (hidden @ weight.T + bias) / cap)`; 0 is no cap.

    With a `group`, `weight` is this rank's vocabulary shard, and `hidden`'s gradient a partial sum.
    """

    words: range | None = None
    """For a padded shard: the token ids of its first rows. The rest must be zeros."""

    def __init__(
        self, cap: float = 0.0, group: dist.ProcessGroup | None = None, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.cap, self.group, self.scale = cap, group, scale
        self._product: Product = torch.mm
        self._add_product: Callable[[Tensor | None, Tensor, Tensor], Tensor] = _add_product
        self._fused: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Tensor | None = None,
        rows: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The summed fp32 loss of hidden [..., H], weight [V, H], labels [...]. Ignores -100.

        `rows` are indices [K] and values [K, H] that stand in for those rows of `weight`. A few
        rows of a frozen head are trained this way, with no copy or gradient of all of it.
        """
        indices, values = rows or (None, None)
        tensors = hidden.flatten(0, -2), weight, bias, values, indices, labels.flatten()
        return _Loss.apply(*tensors, self, torch.is_grad_enabled())

    def per_token(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Tensor | None = None,
        rows: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Each label's fp32 loss, in the shape of `labels`.

        If any part of the head is trained, the backward pass computes the logits again.
        """
        indices, values = rows or (None, None)
        tensors = hidden.flatten(0, -2), weight, bias, values, indices, labels.flatten()
        return _TokenLosses.apply(*tensors, self, torch.is_grad_enabled()).view(labels.shape)

    def tune(self, tuner: Tuner, vocabulary: int, compiled: bool) -> None:
        """`vocabulary` is this rank's shard size. `compiled` fuses the softmax to two kernels."""
        if tuner.device.type != "cpu" and tuner.dtype != torch.float32:
            factors = tuner.random(2, _TRIAL_WIDTH, _TRIAL_WIDTH).detach()
            ways = (
                lambda a, b, add=add: add(b.float(), a.T, b)
                for add in (_add_product, _add_product_in_fp32)
            )
            if tuner.passes("matrix products that accumulate in fp32", *ways, *factors):
                self._add_product = _add_product_in_fp32
        large = tuner.dtype == torch.float32 and vocabulary >= _ONEDNN_VOCABULARY
        if large and tuner.device.type == "cpu" and tuner.agreed(_has_avx512()):
            factors = tuner.random(2, _TRIAL_WIDTH, _TRIAL_WIDTH).detach()
            if tuner.passes("oneDNN's products for the head", torch.mm, _onednn, *factors):
                self._product, self._add_product = _onednn, partial(_add_in_slabs, _onednn)
        if not compiled:
            return
        plain = ChunkedLoss(self.cap, scale=self.scale)  # With no group, so with no collectives.
        tuned = copy(plain)
        tuned._fused = tuner.compile_whole(_statistics), tuner.compile_whole(_to_gradient)
        std = (max(self.cap / 4, 1) / self.scale / _TRIAL_WIDTH**0.5) ** 0.5  # To reach the cap.
        hidden, weight = (tuner.random(n, _TRIAL_WIDTH, std=std) for n in (_TRIAL_ROWS, vocabulary))
        labels = torch.arange(_TRIAL_ROWS, device=tuner.device) * 7919 % vocabulary
        labels[::10] = IGNORED
        if tuner.passes("the fused loss", plain, tuned, hidden, weight, labels):
            self._fused = tuned._fused


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, how, training = inputs
        losses, grads, ctx.scale = _sweep(how, ctx.needs_input_grad if training else None, *tensors)
        ctx.save_for_backward(*grads)
        return losses.sum(dtype=torch.float64).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, factor = ctx.saved_tensors, grad * ctx.scale
        # Skip a head-sized copy if the factor is 1, as usual. On a GPU, checking would sync.
        if not (type(factor) is Tensor and factor.is_cpu and factor == 1):
            grads = [None if g is None else _times(g, factor) for g in grads]
        return *grads, None, None, None, None


class _TokenLosses(torch.autograd.Function):
    """A row's gradient can be scaled afterwards. The head's is a sum over rows, and cannot."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.how, training = inputs
        ctx.trains_head = any(ctx.needs_input_grad[1:])
        wanted = ctx.needs_input_grad if training and not ctx.trains_head else None
        losses, grads, ctx.scale = _sweep(ctx.how, wanted, *tensors)
        ctx.save_for_backward(*(tensors if ctx.trains_head else grads[:1]))
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.trains_head:
            return _times(ctx.saved_tensors[0], grad[:, None] * ctx.scale), *[None] * 7
        largest = grad.abs().max().clamp(min=1e-30)  # Factors of at most 1 cannot overflow fp16.
        wanted, factors = ctx.needs_input_grad, grad[:, None] / largest
        _, grads, scale = _sweep(ctx.how, wanted, *ctx.saved_tensors, factors=factors)
        return *(None if g is None else _times(g, largest * scale) for g in grads), *[None] * 4


def _sweep(
    how: ChunkedLoss, wanted: Sequence[bool] | None, *tensors: Any, factors: Tensor | None = None
) -> tuple[Tensor, list[Any], float]:
    """Each row's loss; the `wanted` gradients of their sum; and the scale that those still lack.

    `factors` [rows, 1] weight the rows in that sum.
    """
    hidden, weight, bias, values, indices, labels = tensors
    most = CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS
    chunks, fp16 = _even_slices(len(hidden), most // len(weight)), hidden.dtype == torch.float16
    boost = (_FP16_BOOST if fp16 else 1.0) if wanted else None
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    grad_hidden = torch.empty_like(hidden) if wanted else None
    # A frozen head's gradient would be the largest tensor here.
    trains_weight, trains_bias = wanted[1:3] if wanted else (False, False)
    grad_weight = grad_bias = grad_values = None
    for chunk in chunks:
        if bias is None:
            logits = how._product(hidden[chunk], weight.T)  # [rows, V]
        else:
            logits = F.linear(hidden[chunk], weight, bias)
        if values is not None:
            own = F.linear(hidden[chunk], values, None if bias is None else bias[indices])
            logits.index_copy_(1, indices, own)
        score = _score_fused if how._fused and len(logits) > 1 else _score
        losses[chunk] = score(logits, labels[chunk], how, boost)[:, 0]
        if factors is not None:
            logits.mul_(factors[chunk])
        if trains_bias:
            summed = logits.sum(dim=0, dtype=torch.float32)
            grad_bias = summed if grad_bias is None else grad_bias + summed
        if grad_hidden is not None and values is not None:
            own = logits.index_select(1, indices)
            grad_values = _add_product(grad_values, own.T, hidden[chunk])
            rest = how._product(logits.index_fill_(1, indices, 0), weight)
            grad_hidden[chunk] = rest.addmm_(own, values)
        elif grad_hidden is not None:
            grad_hidden[chunk] = how._product(logits, weight)
        if trains_weight and len(chunks) == 1 and not fp16:
            grad_weight = logits.T @ hidden
        elif trains_weight:
            grad_weight = how._add_product(grad_weight, logits.T, hidden[chunk])
        del logits  # Before the next chunk's are made.
    grads = [grad_hidden, grad_weight, grad_bias, grad_values]
    if not fp16:  # fp16 sums stay in fp32 until backward applies the loss scale.
        grads = [None if g is None else g.to(weight.dtype) for g in grads]
    return losses, grads, how.scale / (boost or 1)


def _times(grad: Tensor, factor: Tensor) -> Tensor:
    """Multiply fp16 gradients in fp32, since the factor may be outside fp16's range."""
    return (grad.float() if grad.dtype == torch.float16 else grad) * factor


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right` in fp32, in place."""
    if left.dtype == torch.bfloat16 and type(left) is Tensor and left.is_cpu:
        return _add_in_slabs(torch.mm, total, left, right)
    if left.dtype == torch.bfloat16:
        return (left @ right).float() if total is None else total.add_(left @ right)
    left, right = left.float(), right.float()
    return left @ right if total is None else total.addmm_(left, right)


def _add_in_slabs(product: Product, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Accumulate in cache-sized slabs. On a CPU, one whole product would be mostly page faults."""
    if total is None:
        total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    for rows in _even_slices(len(left), _SLAB_ELEMENTS // right.shape[1]):
        total[rows].add_(product(left[rows], right))
    return total


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not active_fake_mode()


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    """torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def _add_product_in_fp32(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """cuBLAS accumulates into fp32 directly, saving three passes over the head's gradient."""
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _even_slices(count: int, most: int) -> list[slice]:
    pieces = -(-count // max(1, most))
    return [slice(count * at // pieces, count * (at + 1) // pieces) for at in range(pieces)]


def _unpadded(logits: Tensor, how: ChunkedLoss) -> Tensor:
    """A view. The padding's logits stay 0, which is then also their gradient."""
    return logits[:, : len(how.words)] if how.words else logits


def _columns(labels: Tensor, vocabulary: int, how: ChunkedLoss) -> Tensor:
    """[rows, 1]: label indices in this rank's shard, out of range if elsewhere or ignored."""
    if how.words:
        return labels[:, None] - how.words.start
    return labels[:, None] - (how.group.rank() * vocabulary if how.group else 0)


def _score_fused(logits: Tensor, labels: Tensor, how: ChunkedLoss, boost: float | None) -> Tensor:
    """As `_score`, reading the logits twice and writing them once."""
    assert how._fused
    (statistics, to_gradient), logits = how._fused, _unpadded(logits, how)
    column, supervised = _columns(labels, logits.shape[1], how), (labels != IGNORED)[:, None]
    with torch.autocast(logits.device.type, enabled=False):  # Autocast would force a recompile.
        normalizer, target = statistics(*_any_rows(logits, column), how.scale, how.cap)
        if how.group:
            mine = torch.stack([normalizer, target])
            shares = mine.new_empty(how.group.size() * 2, *mine.shape[1:])
            dist.all_gather(list(shares.split(2)), mine, how.group)
            normalizer, target = shares[::2].logsumexp(dim=0), shares[1::2].sum(dim=0)
        if boost:
            rows = _any_rows(logits, column, normalizer, supervised.float() * boost)
            to_gradient(*rows, how.scale, how.cap)
    return (normalizer - target) * supervised


def _any_rows(*tensors: Tensor) -> tuple[Tensor, ...]:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensors


def _statistics(logits: Tensor, column: Tensor, scale: float, cap: float) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, and its label's logit (0 if the label is in another shard)."""
    held = column.clamp(0, logits.shape[1] - 1)
    target = _capped(logits.gather(1, held), scale, cap) * (column == held)
    scores = _capped(logits, scale, cap)
    # Under a small cap no exponential leaves fp32's range, which spares a pass for the maximum.
    peak = cap if 0 < cap <= 40 else scores.amax(dim=1, keepdim=True)
    return (scores - peak).exp().sum(dim=1, keepdim=True).log() + peak, target


def _to_gradient(
    logits: Tensor, column: Tensor, normalizer: Tensor, weight: Tensor, scale: float, cap: float
) -> None:
    scores = _capped(logits, scale, cap)
    is_label = torch.arange(logits.shape[1], device=logits.device) == column
    grad = ((scores - normalizer).exp() - is_label.float()) * weight
    logits.copy_(grad * (1 - (scores / cap).square()) if cap else grad)


def _capped(logits: Tensor, scale: float, cap: float) -> Tensor:
    return soft_cap(logits.float() * scale, cap)


def _score(logits: Tensor, labels: Tensor, how: ChunkedLoss, boost: float | None) -> Tensor:
    """Losses [rows, 1]. In training, overwrites `logits` with `boost` times their gradient."""
    # On a CPU, work on a few rows at a time so they stay in cache. Elsewhere, slices only bound
    # the fp32 copies, and are large since each costs kernel launches or collectives.
    cached = type(logits) is Tensor and logits.is_cpu and not how.group
    most = (_CACHED_LOGITS if cached else WIDENED_LOGITS) // logits.shape[1]
    losses, logits = [], _unpadded(logits, how)
    for rows in _even_slices(len(logits), most):
        wide = logits[rows].float()
        if how.scale != 1:
            wide.mul_(how.scale)
        tanh_ = _tanh_by_sigmoid_ if cached and logits.dtype != wide.dtype else Tensor.tanh_
        losses.append(_cross_entropy(wide, labels[rows], how, boost, tanh_))
        if boost and logits.dtype != wide.dtype:
            logits[rows] = wide
    return torch.cat(losses)


def _tanh_by_sigmoid_(x: Tensor) -> Tensor:
    """Several times faster on a CPU. Its error of 1e-7 is far below 16-bit logits' own."""
    return x.mul_(2).sigmoid_().mul_(2).sub_(1)


def _cross_entropy(
    logits: Tensor, labels: Tensor, how: ChunkedLoss, boost: float | None, tanh_: Callable[..., Any]
) -> Tensor:
    """Each row's loss. In training, overwrites `logits` with the gradient before the soft cap."""
    cap, group, squared = how.cap, how.group, None
    if cap:
        tanh_(logits.div_(cap))
        squared = logits.square() if boost else None
        logits.mul_(cap)
    peak = logits.amax(dim=1, keepdim=True)
    if group:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    logits.sub_(peak)

    column = _columns(labels, logits.shape[1], how)
    held = column.clamp(0, logits.shape[1] - 1)
    mine = column == held
    target = logits.gather(1, held) * mine
    sums = torch.stack([target, logits.exp_().sum(dim=1, keepdim=True)])
    if group:
        dist.all_reduce(sums, group=group)
    target, normalizer = sums
    supervised = (labels != IGNORED)[:, None]
    loss = (normalizer.log() - target) * supervised
    if boost:
        logits.mul_(supervised * boost / normalizer).scatter_add_(1, held, mine * -boost)
    if squared is not None:
        logits.addcmul_(logits, squared, value=-1)  # The cap's slope is 1 - tanh².
    return loss
