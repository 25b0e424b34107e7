"""Tensor parallelism: how weights are split, and how activations pass into and out of a block."""

from collections.abc import Callable, Sequence

from mindspore import Tensor, nn

from toolkit_megatron.engines.mindspore.collectives import Group

Region = tuple[slice, ...]


def split_axis(name: str) -> int | None:
    """The axis that tensor parallelism shards, or None for a replicated weight."""
    if name.endswith("norm.weight"):
        return None
    return 1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0


def region(name: str, shape: Sequence[int], group: Group) -> Region:
    """The part of a weight that this worker holds."""
    slices = [slice(0, size) for size in shape]
    if (axis := split_axis(name)) is not None:
        share = shape[axis] // group.size
        slices[axis] = slice(group.rank * share, (group.rank + 1) * share)
    return tuple(slices)


class Stream:
    """The layout of the residual stream [T, H] between blocks, and the collectives around them.

    With sequence parallelism each rank has some of the rows, and otherwise all of them. Inside a
    block each rank has all the rows, and computes a partial sum.
    """

    def __init__(self, group: Group, sequence_parallel: bool) -> None:
        self.group, self.is_split = group, sequence_parallel
        collect = group.all_gather if sequence_parallel else _unchanged
        add_up = group.reduce_scatter if sequence_parallel else group.all_reduce
        # Each collective is the other's backward pass.
        self.enter = _Passage(collect, add_up) if group.size > 1 else _unchanged
        self.leave = _Passage(add_up, collect) if group.size > 1 else _unchanged


def _unchanged(x: Tensor) -> Tensor:
    return x


class _Passage(nn.Cell):
    """A collective with its own backward: MindSpore's assumes a separate loss on each rank."""

    def __init__(
        self, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.forward, self.backward = forward, backward

    def construct(self, x: Tensor) -> Tensor:
        return self.forward(x)

    def bprop(self, x: Tensor, out: Tensor, grad: Tensor) -> tuple[Tensor]:
        return (self.backward(grad),)
