"""Soft-capped, vocabulary-parallel cross-entropy, computed a chunk of rows at a time.

Each chunk's gradient is taken while its logits exist, so none are stored or made twice. Only three
numbers for each row pass between the workers.
"""

from mindspore import Tensor, nn, ops

from toolkit_megatron.data.samples import IGNORED
from toolkit_megatron.engines.mindspore.attention import soft_cap, soft_cap_backward
from toolkit_megatron.engines.mindspore.collectives import Group

CHUNK_LOGITS = 1 << 24  # 64 MiB in fp32. The CPU's broadcasting kernels need many times that.


def locate(tokens: Tensor, rows: int, group: Group) -> tuple[Tensor, Tensor]:
    """Each token's index in this rank's vocabulary shard of `rows`, and 1.0 if it is in it."""
    shifted = tokens - group.rank * rows
    place = ops.clamp(shifted, 0, rows - 1)
    return place, (place == shifted).float()


class VocabularyParallelLoss(nn.Cell):
    def __init__(self, cap: float, group: Group) -> None:
        super().__init__()
        self.cap, self.group = cap, group
        self._gradients: tuple[Tensor, Tensor] | None = None

    def construct(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """hidden [T, H], this worker's weight [V, H] and labels [T] give the sum in fp32."""
        weight, rows = weight.astype(hidden.dtype), max(1, CHUNK_LOGITS // weight.shape[0])
        losses, grad_hidden = [], []
        grad_weight = ops.zeros(weight.shape) if self.training else None
        for start in range(0, hidden.shape[0], rows):
            chunk = hidden[start : start + rows]
            logits = soft_cap(ops.dense(chunk, weight).float(), self.cap)  # [rows, V]
            loss, grad = self._cross_entropy(logits, labels[start : start + rows, None])
            losses.append(loss)
            if grad is not None:
                grad = soft_cap_backward(grad, logits, self.cap).astype(hidden.dtype)
                grad_hidden.append(ops.matmul(grad, weight))
                grad_weight += ops.MatMul(transpose_a=True)(grad, chunk).float()
        if self.training:
            self._gradients = ops.cat(grad_hidden), grad_weight
        return ops.sum(ops.cat(losses))

    def bprop(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, out: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, None]:
        """The gradient of `hidden` is partial: it still has to be summed over the ranks."""
        assert self._gradients is not None, "call set_train() before the forward pass"
        (grad_hidden, grad_weight), self._gradients = self._gradients, None
        return grad_hidden * grad.astype(hidden.dtype), grad_weight * grad, None

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each row's loss [rows, 1] and, in training, the gradient of this rank's logits."""
        column, mine = locate(labels, logits.shape[1], self.group)
        peak = ops.amax(logits, 1, True)
        odds = ops.exp(logits - peak)
        here = [peak, ops.sum(odds, 1, True), ops.gather_elements(logits, 1, column) * mine]
        everywhere = self.group.all_gather(ops.stack(here)[None])  # [workers, 3, rows, 1]
        peaks, sums, targets = (everywhere[:, i] for i in range(len(here)))
        top = ops.amax(peaks, 0)
        normalizer = ops.sum(sums * ops.exp(peaks - top), 0)
        supervised = (labels != IGNORED).float()
        loss = (ops.log(normalizer) + (top - ops.sum(targets, 0))) * supervised
        if not self.training:
            return loss, None
        probabilities = odds * (ops.exp(peak - top) * supervised / normalizer)
        # Gathered and put back: on Ascend, a scatter cannot add.
        at_label = ops.gather_elements(probabilities, 1, column) - mine
        return loss, ops.scatter(probabilities, 1, column, at_label)
