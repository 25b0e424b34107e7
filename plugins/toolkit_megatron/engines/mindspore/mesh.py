"""Process groups: HCCL on Ascend, and MindSpore's own transport on the CPU."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

import mindspore as ms
import numpy as np
from mindspore import communication

from toolkit import Worker
from toolkit_megatron.engines.mindspore.collectives import Group
from toolkit_megatron.engines.mindspore.cpu import CpuGroup


@dataclass(frozen=True)
class Mesh:
    """One worker's groups. The default is a worker on its own."""

    world: Group = field(default_factory=Group)
    tensor: Group = field(default_factory=Group)
    """Workers that split each layer, and see the same samples."""
    data: Group = field(default_factory=Group)
    """Workers that hold the same weights, and see different samples."""

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """Every worker's `values`. No backend sends fp64, so each goes as four 16-bit integers."""
        words = np.array(values, np.float64).view(np.uint16).astype(np.float32)
        everyone = self.world.all_gather(ms.Tensor(words)).asnumpy()
        return everyone.astype(np.uint16).view(np.float64).reshape(self.world.size, -1).tolist()


def join(worker: Worker, tensor_size: int) -> Mesh:
    """Tensor-parallel peers are neighbours in rank, and so share a node's fast links."""
    if worker.device == "cpu":
        ms.set_device("CPU")
        ms.device_context.cpu.op_tuning.threads_num(int(os.environ.get("OMP_NUM_THREADS", 1)))
        ms.runtime.launch_blocking()  # Else its async threads spin and starve other workers.
    else:
        ms.set_device("Ascend", worker.local_rank)
    communication.init()
    # MindSpore's first op replaces our SIGINT handler, which saves. Run one, then restore it.
    ms.ops.zeros(1).asnumpy()
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))

    everyone = range(worker.world_size)
    first_peer = worker.rank - worker.rank % tensor_size
    return Mesh(
        world=_group(worker, "world", everyone),
        tensor=_group(worker, "tensor", everyone[first_peer : first_peer + tensor_size]),
        data=_group(worker, "data", everyone[worker.rank % tensor_size :: tensor_size]),
    )


def _group(worker: Worker, purpose: str, ranks: range) -> Group:
    name = f"{purpose}_{ranks[0]}"
    if len(ranks) == worker.world_size:
        name = communication.GlobalComm.WORLD_COMM_GROUP
    elif len(ranks) > 1:
        communication.create_group(name, list(ranks))
    kind = CpuGroup if worker.device == "cpu" else Group
    return kind(name, ranks.index(worker.rank), len(ranks))
