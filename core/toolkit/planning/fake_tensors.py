"""Runs torch on fake tensors and a fake process group, and tracks the memory they would use."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from traceback import FrameSummary, extract_stack
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # Teaches fake tensors each collective's shapes.
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from toolkit.training.task import Worker

_TORCH = str(Path(torch.__file__).parent)
_CORE = str(Path(__file__).parents[1])
_MOST_REAL = 1 << 22  # Elements.


class Ledger(TorchDispatchMode):
    """Counts a tensor's storage from the operation that makes it until it is freed.

    Token ids, masks and meshes stay real, since shapes and branches depend on them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.guesses: dict[str, None] = {}
        """Source lines that read a fake tensor's value, as with `.item()`, and got 1."""
        self.counting = True
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind is not Tensor for kind in types):
            return NotImplemented  # A DTensor comes back as operations on its local shard.
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if _stays_real(func, inputs, args, kwargs):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default and _has_no_value(inputs[0]):
            if not (frame := culprit(extract_stack())).filename.startswith(_CORE):
                self.guesses[place(frame)] = None
            return 1.0 if inputs[0].is_floating_point() else 1
        result = func(*args, **kwargs)
        for leaf in tree_leaves(result) if self.counting else ():
            if isinstance(leaf, FakeTensor) and not leaf.is_meta:
                self.count(leaf.untyped_storage())
        return result

    def count(self, storage: UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


@contextmanager
def faking(worker: Worker) -> Iterator[Ledger]:
    ledger = Ledger()
    resize, propagate = UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

    def counted_resize(storage: UntypedStorage, size: int) -> Any:
        """FSDP gathers and frees weights by resizing storage, which no dispatch mode sees."""
        result = resize(storage, size)
        ledger.count(storage)
        return result

    def uncounted_propagation(*args: Any) -> Any:
        """DTensor infers shapes by running the op on unsharded tensors, which must not count."""
        with _replaced(ledger, "counting", False):
            return propagate(*args)

    dist.init_process_group(
        "fake", store=FakeStore(), rank=worker.rank, world_size=worker.world_size
    )
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        stack.enter_context(_replaced(UntypedStorage, "resize_", counted_resize))
        stack.enter_context(
            _replaced(ShardingPropagator, propagate.__name__, uncounted_propagation)
        )
        # `Module.to` swaps fake parameters, and would object to the mode's own weak references.
        stack.enter_context(_replaced(weakref, "getweakrefs", lambda _: []))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(ledger)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def held_bytes(tensors: Iterable[object]) -> int:
    """The bytes of this rank's shards, counting a shared storage once."""
    shards = (t._local_tensor if isinstance(t, DTensor) else t for t in tensors)
    storages = {id(s := t.untyped_storage()): s for t in shards if isinstance(t, Tensor)}
    return sum(storage.nbytes() for storage in storages.values())


def culprit(frames: list[FrameSummary]) -> FrameSummary:
    """The innermost frame that is neither torch's nor this file's."""
    ours = (_TORCH, __file__, "<")
    return next((f for f in reversed(frames) if not f.filename.startswith(ours)), frames[-1])


def place(frame: FrameSummary) -> str:
    return f"{Path(*Path(frame.filename).parts[-2:])}, line {frame.lineno}"


def _stays_real(func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> bool:
    if func.overloadpacket is torch.ops.aten.arange:
        whole = all(isinstance(bound, int) and bound <= _MOST_REAL for bound in args)
        return whole and not (kwargs.get("dtype") or torch.int64).is_floating_point
    real = (type(t) is Tensor and t.is_cpu and not t.is_floating_point() for t in inputs)
    if not (inputs and func.namespace == "aten" and all(real)):
        return False
    shapes = (t.shape for t in inputs if torch.Tag.pointwise in func.tags)
    return torch.broadcast_shapes(*shapes).numel() <= _MOST_REAL  # Not a mask of S × S.


def _has_no_value(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None
