"""A group of workers, and the three collectives that the engine is built on."""

from dataclasses import dataclass

from mindspore import Tensor, ops


@dataclass(frozen=True)
class Group:
    """Parts are cut and joined along the first axis, in the order of rank."""

    name: str = ""
    rank: int = 0
    size: int = 1

    def part(self, whole: Tensor) -> Tensor:
        rows = whole.shape[0] // self.size
        return whole if self.size == 1 else whole[self.rank * rows : (self.rank + 1) * rows]

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the workers."""
        return x if self.size == 1 else ops.AllReduce(group=self.name)(x.contiguous())

    def all_gather(self, part: Tensor) -> Tensor:
        return part if self.size == 1 else ops.AllGather(group=self.name)(part.contiguous())

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This worker's part of the sum."""
        return x if self.size == 1 else ops.ReduceScatter(group=self.name)(x.contiguous())
