"""Counts what the pretend device is asked to do: eager operations, compiled graphs and Triton's."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch._inductor import ir, memory, scheduler
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.trace.card import Card, lowered
from benchmarks.trace.device import NAME
from toolkit.planning.fake_tensors import Ledger

_NO_KERNEL = ("empty", "detach", "_unsafe_view", "wait_tensor", "record", "prim::", "_wrap", "lift")
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm")
_TOUCH_ONLY_THEIR_OUTPUT = ("embedding", "index", "index_select", "gather")
_READ_NO_INPUT = (
    "zeros_like",
    "ones_like",
    "new_zeros",
    "new_ones",
    "fill_",
    "zero_",
    "bernoulli_",
)


class Counts(TorchDispatchMode):
    """`bytes` is what all kernels but products and attention read and write."""

    supports_higher_order_operators = True

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()
        self._card, self._in_graph = card, False
        self._graphs: dict[object, tuple[Counter[str], int]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (FakeTensor, Tensor) for kind in types):
            return NotImplemented  # A DTensor comes back as operations on its local shard.
        result = func(*args, **(kwargs or {}))
        ins, outs = ([t for t in tree_leaves(x) if isinstance(t, Tensor)] for x in (args, result))
        free = getattr(func, "is_view", False) or any(word in func.name() for word in _NO_KERNEL)
        if not free and any(t.device.type == NAME for t in (*ins, *outs)):
            self._count(func, ins, outs, kwargs or {})
        return result

    def _count(self, func: Any, ins: list[Tensor], outs: list[Tensor], kwargs: Any) -> None:
        totals, name = self.totals, func.name().rpartition(":")[2].partition(".")[0]
        if "c10d" in func.name():
            totals["collectives"] += 1
            totals["collective bytes"] += max(t.nbytes for t in (*ins, *outs))
            return
        if name in _PRODUCTS:
            totals["flops"] += 2 * outs[0].numel() * ins[-1].shape[-2]
        if self._in_graph:
            return
        totals["kernels"] += 1
        crosses = name == "_to_copy" and ins[0].device != outs[0].device
        totals["waits"] += name == "_local_scalar_dense" or (
            crosses and "non_blocking" not in kwargs
        )
        if name not in _PRODUCTS and "attention" not in name:
            touched = outs * 2 if name in _TOUCH_ONLY_THEIR_OUTPUT else [*ins, *outs]
            touched = outs if name in _READ_NO_INPUT else ins if name == "copy_" else touched
            totals["bytes"] += _bytes(touched)

    def run_graph(self, graph: GraphModule, inputs: list[Any], ledger: Ledger) -> Any:
        key = graph, *(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if key not in self._graphs:
            with lowered(graph, inputs, self._card) as lowering:
                schedule = scheduler.Scheduler(lowering.operations)
                self._graphs[key] = _fused(schedule.nodes), _rise(schedule, lowering)
        counts, rise = self._graphs[key]
        self.totals.update(counts)
        ledger.peak = max(ledger.peak, ledger.live + rise)
        with patch.object(self, "_in_graph", True):
            return graph(*inputs)

    @contextmanager
    def of_triton(self) -> Iterator[None]:
        """Libraries' own Triton kernels are not run. Each touches its tensors once."""
        from triton.runtime import Autotuner, JITFunction

        def launch(_kernel: object, *args: Any, **kwargs: Any) -> None:
            tensors = {id(t): t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)}
            self.totals.update({"kernels": 1, "bytes": _bytes([*tensors.values()])})

        run: Callable[..., None] = launch
        with patch.object(JITFunction, "run", run), patch.object(Autotuner, "run", run):
            yield


def _bytes(tensors: list[Tensor]) -> int:
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)


def _rise(schedule: scheduler.Scheduler, lowering: GraphLowering) -> int:
    """The most bytes that a graph holds beyond its inputs, by Inductor's own memory planning."""
    buffers = schedule.nodes, schedule.name_to_buf, schedule.name_to_fused_node
    ends = OrderedSet(lowering.graph_inputs), OrderedSet(lowering.get_output_names())
    peak, inputs = memory.prepare_planning_info(*buffers, *ends)
    return peak - sum(buffer.mpi_buffer.size_free for buffer in inputs.values())


def _fused(nodes: list[scheduler.BaseSchedulerNode]) -> Counter[str]:
    found: Counter[str] = Counter()
    for node in nodes:
        operation = getattr(node, "node", None)
        if isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(
            operation, ir.MultiOutput | ir._CollectiveKernel
        ):
            continue
        found["kernels"] += 1
        name = str(getattr(operation, "op_overload", ""))
        if not (node.is_template() or "mm." in name or "attention" in name):
            found["bytes"] += node.get_read_write_buffers_sizes()
    return found
