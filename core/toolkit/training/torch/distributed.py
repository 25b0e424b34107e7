"""Sets up a torch worker: its numerics, and NCCL on CUDA or gloo on the CPU."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from toolkit.settings.common import RunOptions, Settings
from toolkit.training.task import Worker

# Effectively none: the driver detects hangs (--hang-timeout), and collects every rank's stack.
TIMEOUT = timedelta(days=14)


def set_numerics(settings: Settings) -> None:
    job = RunOptions.of(settings)
    if job.tf32:
        torch.backends.cuda.matmul.allow_tf32 = True
    if job.deterministic:
        torch.use_deterministic_algorithms(True)
        # It would write every new tensor once more, only to expose reads of uninitialized memory.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def process_group(worker: Worker, seed: int) -> Iterator[None]:
    """Also seeds torch, so that `build_model` makes the same weights on every worker."""
    device = torch.device(worker.device)
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"  # The loop's bookkeeping stays off the GPU's streams.
    alone = worker.world_size == 1
    if device.type == "cpu" and not alone:
        # Every core is busy, and gloo's threads would preempt the computation at each message.
        with suppress(AttributeError, OSError):  # Linux only.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if not alone and "GLOO_SOCKET_IFNAME" not in os.environ:
        _choose_interface(os.environ.get("MASTER_ADDR", "localhost"))
    dist.init_process_group(
        backend,
        store=dist.HashStore() if alone else None,
        rank=worker.rank,
        world_size=worker.world_size,
        timeout=TIMEOUT,
    )
    # A mesh's subgroups use these defaults (30 and 10 minutes), not the timeout above.
    vars(dist.distributed_c10d).update(default_pg_timeout=TIMEOUT, default_pg_nccl_timeout=TIMEOUT)
    torch.manual_seed(seed)
    yield
    # Not on failure: peers would report a lost connection before this worker reports the cause.
    dist.destroy_process_group()


def _choose_interface(node_0: str) -> None:
    """Pick gloo's interface if the host name resolves to loopback, as it does on Debian."""
    with suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((node_0, 1))  # A UDP connect sends nothing, and only selects the route.
        for name, addresses in psutil.net_if_addrs().items():
            if route.getsockname()[0] in (entry.address for entry in addresses):
                os.environ["GLOO_SOCKET_IFNAME"] = name
