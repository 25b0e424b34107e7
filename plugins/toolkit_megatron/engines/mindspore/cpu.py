"""Workarounds for what MindSpore's CPU backend lacks. Ascend uses none of them."""

from mindspore import Tensor, ops
from mindspore.communication import GlobalComm

from toolkit_megatron.engines.mindspore.collectives import Group

MESSAGE_FLOATS = 1 << 24  # 64 MiB. A peer that is sent over 100 MiB drops the connection.


class CpuGroup(Group):
    """The CPU has AllReduce, and AllGather over all the workers. The rest is made of those."""

    def all_reduce(self, x: Tensor) -> Tensor:
        reduce = super().all_reduce
        if self.size == 1 or x.size <= MESSAGE_FLOATS:
            return reduce(x)
        pieces = ops.split(x.reshape(-1), MESSAGE_FLOATS)
        return ops.cat([reduce(piece) for piece in pieces]).reshape(x.shape)

    def all_gather(self, part: Tensor) -> Tensor:
        native = self.name == GlobalComm.WORLD_COMM_GROUP and part.size <= MESSAGE_FLOATS
        if native or self.size == 1:
            return super().all_gather(part)
        blank = ops.zeros_like(part)
        slots = [part if rank == self.rank else blank for rank in range(self.size)]
        return self.all_reduce(ops.cat(slots))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self.part(self.all_reduce(x))


def tanh(x: Tensor) -> Tensor:
    """The CPU's kernel is off by up to 1e-4 beyond ±3, which a soft-cap of 50 would multiply.

    The double-angle formula is flat at ±1, and so squares that error.
    """
    half = ops.tanh(x * 0.5)
    return (half + half) / (half * half + 1)
