"""torch's Muon on sharded matrices, in one optimizer with AdamW for the other weights.

Muon orthogonalizes whole matrices. The ranks of a stage take one each, in rounds: they exchange
their shards, run torch's own iteration, and exchange the results. No work is done twice, and what
is computed does not depend on the layout.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim import _muon

# It scales an update to the size of AdamW's, so that one learning rate and decay serve both.
_SCALING = "match_rms_adamw"


class MuonWithAdamW(torch.optim.Optimizer):
    def __init__(
        self, adamw: torch.optim.Optimizer, matrices: Sequence[Tensor], mesh: DeviceMesh
    ) -> None:
        """Takes `matrices` from `adamw`. They lie on the last two dimensions of `mesh`."""
        taken, shared = {*matrices}, {key: adamw.defaults[key] for key in ("lr", "weight_decay")}
        for group in adamw.param_groups:
            group["params"] = [p for p in group["params"] if p not in taken]
        # By size, so that the ranks have equal work in a round.
        by_size = sorted(matrices, key=lambda matrix: sorted(matrix.shape))
        muon = torch.optim.Muon([{"params": by_size}], **shared, adjust_lr_fn=_SCALING)
        super().__init__([*muon.param_groups, *adamw.param_groups], {})
        self._adamw, adamw.state = adamw, self.state
        _, *self._grid = mesh.shape
        self._group, _ = dist.new_subgroups_by_enumeration(mesh.mesh.flatten(1).tolist())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._adamw.step()
        group, size = self.param_groups[0], self._group.size()
        matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
        for start in range(0, len(matrices), size):
            batch = matrices[start : start + size]
            updates = [self._with_momentum(matrix, group["momentum"]) for matrix in batch]
            for matrix, update in zip(batch, self._orthogonal(batch, updates, group), strict=True):
                rate = _muon._adjust_lr(group["lr"], _SCALING, matrix.shape)
                weights = _local(matrix).mul_(1 - group["lr"] * group["weight_decay"])
                weights.add_(update, alpha=-rate)

    def _with_momentum(self, matrix: Tensor, momentum: float) -> Tensor:
        """This rank's shard of Nesterov's update, in bf16 as the iteration takes it."""
        assert matrix.grad is not None
        if not (state := self.state[matrix]):
            state["momentum_buffer"] = torch.zeros_like(matrix)
        grad, average = _local(matrix.grad), _local(state["momentum_buffer"])
        return grad.lerp(average.lerp_(grad, 1 - momentum), momentum).bfloat16()

    def _orthogonal(
        self, matrices: list[Tensor], shards: list[Tensor], group: dict[str, Any]
    ) -> list[Tensor]:
        """Rank r computes matrix r. In the last round, some ranks have none."""
        options = group["ns_coefficients"], group["ns_steps"], group["eps"]
        rank, size = self._group.rank(), self._group.size()
        if size == 1:
            return [_muon._zeropower_via_newtonschulz(shards[0], *options)]
        nothing = [shards[0].new_empty(0)] * size
        padded, parts = [*shards, *nothing][:size], nothing
        if rank < len(matrices):
            whole = shards[0].new_empty(matrices[rank].shape)
            parts = [*self._shards_of(whole, matrices[rank])]
        self._exchange(padded, parts)
        if rank < len(matrices):
            whole.copy_(_muon._zeropower_via_newtonschulz(whole, *options))
        self._exchange(parts, padded)
        return shards

    def _shards_of(self, whole: Tensor, like: Tensor) -> Iterator[Tensor]:
        """Each rank's view, in order of rank: tensor parallelism's cut, then FSDP2's of that."""
        assert isinstance(like, DTensor)
        (fsdp, tensor), last = self._grid, like.placements[-1]
        is_cut = like.device_mesh.ndim > 1 and isinstance(last, Shard)
        cuts = _chunks(whole, tensor, last.dim) if is_cut else [whole] * tensor  # type: ignore[attr-defined]
        for row in zip(*(_chunks(cut, fsdp, 0) for cut in cuts), strict=True):
            yield from row

    def _exchange(self, given: list[Tensor], taken: list[Tensor]) -> None:
        """Sends `given[r]` to rank r, and fills `taken[r]` from it."""
        sent = torch.cat([tensor.flatten() for tensor in given])
        incoming, outgoing = ([tensor.numel() for tensor in side] for side in (taken, given))
        received = sent.new_empty(sum(incoming))
        dist.all_to_all_single(received, sent, incoming, outgoing, self._group)
        for tensor, values in zip(taken, received.split(incoming), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _chunks(tensor: Tensor, count: int, dim: int) -> list[Tensor]:
    """As DTensor cuts it: the last chunks may be short or empty."""
    return [*tensor.chunk(count, dim), *[tensor.narrow(dim, 0, 0)] * count][:count]


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
