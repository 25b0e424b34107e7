"""A group of workers, and the three collectives that the engine is built on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from mindspore import Tensor, ops


@dataclass(frozen=True)
class Group:
    """A process group. Tensors are sharded and gathered along the first axis, in rank order."""

    name: str = ""
    rank: int = 0
    size: int = 1

    def part(self, whole: Tensor) -> Tensor:
        rows = whole.shape[0] // self.size
        return whole if self.size == 1 else whole[self.rank * rows : (self.rank + 1) * rows]

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the workers."""
        return self._run(ops.AllReduce, x)

    def all_gather(self, part: Tensor) -> Tensor:
        return self._run(ops.AllGather, part)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This worker's part of the sum."""
        return self._run(ops.ReduceScatter, x)

    def _run(self, kind: Callable[..., ops.Primitive], x: Tensor) -> Tensor:
        return x if self.size == 1 else _operator(kind, self.name)(x.contiguous())


@cache
def _operator(kind: Callable[..., ops.Primitive], group: str) -> ops.Primitive:
    return kind(group=group)
