"""Training state on Distributed Checkpoint, and final weights as safetensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from toolkit.data.safetensors_writer import SHARD_BYTES, StoredTensor, write_shards
from toolkit.support.findings import UserError
from toolkit.training.torch.distributed import TIMEOUT

# safetensors' names for torch's types, where they are not the first letter and the bits.
_STORED_AS = {
    "bfloat16": "BF16",
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}

State = dict[str, Any]


def write_state(folder: Path, state: State) -> None:
    _refuse_non_finite(state)
    dcp.save(state, checkpoint_id=folder)


def begin_writing_state(folder: Path, state: State, local_workers: int) -> Callable[[], Any] | None:
    """Copy `state` to the host and return its writer. If memory is short, write it and return."""
    needed = local_workers * sum(shard.nbytes for shard in _shards(state))
    if _on_any_worker(2 * needed > _spare_bytes(local_workers)):
        write_state(folder, state)
        return None
    _refuse_non_finite(state)
    copy = tree_map_only(Tensor, _host_copy, state)
    # Copying ahead calls CUDA, and a new thread's device is GPU 0: every rank would open it.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    return partial(dcp.save, copy, storage_writer=writer, process_group=_writers(dist.group.WORLD))


def _refuse_non_finite(state: State) -> None:
    """Finite gradients can still overflow in the update, which only the next loss would show."""
    # Check only tensors with optimizer state: a mask, for example, may hold -inf on purpose.
    names = {name.partition("@")[0] for name in state["optimizer"]}  # Or `name@rank`, by shard.
    trained = {name: tensor for name, tensor in state["model"].items() if name in names}
    shards = _shards({**state, "model": trained})
    floats = (s for s in shards if s.is_floating_point() and s.element_size() > 1 and s.numel())
    # The extremes, since `isfinite` would allocate a mask as large as each tensor.
    extremes: dict[torch.device, list[Tensor]] = defaultdict(list)  # One wait for each device.
    for shard in floats:
        extremes[shard.device] += shard.aminmax()
    if _on_any_worker(not all(torch.stack(each).isfinite().all() for each in extremes.values())):
        raise UserError(
            "The weights or the optimizer's state are no longer finite, and were not saved.",
            "Lower --learning-rate, and resume from the last checkpoint.",
            code="non-finite",
        )


def _shards(state: State) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
    return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def _host_copy(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", copy=True)
    # `from_local` would move the shard back to the mesh's device.
    return DTensor(_host_copy(tensor.to_local()), tensor._spec, requires_grad=False)


def _spare_bytes(local_workers: int) -> int:
    """Free host memory, within any cgroup limit, which psutil's `available` ignores."""
    spare = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError, IndexError):
        group = Path("/proc/self/cgroup").read_text().split("0::/")[1].strip()
        held = local_workers * psutil.Process().memory_info().rss
        for level in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # The file says "max" where there is no limit.
                spare.append(int(Path("/sys/fs/cgroup", level, "memory.max").read_text()) - held)
    return min(spare)


def _on_any_worker(true_here: bool) -> bool:
    votes = torch.tensor(int(true_here), device="cpu")
    if dist.is_initialized():
        dist.all_reduce(votes)
    return bool(votes)


@cache
def _writers(_world: dist.ProcessGroup) -> dist.ProcessGroup:
    """A separate group, so background saves' collectives do not interleave with training's."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def load_state(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = live_state(model, optimizer)
    # A parameter that has never had a gradient has no optimizer state in the checkpoint.
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    saved = {key.rpartition(".")[0] for key in keys}
    for name, parameter in model.named_parameters():
        if f"optimizer.{name}" not in saved:
            state["optimizer"].pop(name, None)
            optimizer.state.pop(parameter, None)
    dcp.load(state, checkpoint_id=folder)


def live_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> State:
    """The live tensors, by parameter name, so that they load in place under any layout.

    Hyperparameters are left out: they always come from the settings.
    """
    by_name = get_optimizer_state_dict(model, optimizer)["state"]
    return {"model": model.state_dict(), "optimizer": by_name}


def write_safetensors(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES
) -> None:
    """Hugging Face's file layout, holding one shard in memory at a time."""

    def stored(name: str, tensor: Tensor) -> StoredTensor:
        # A copy, since the caller may reuse its tensor for the next one.
        flat = tensor.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8)
        kind, width = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
        dtype = _STORED_AS.get(kind, f"{kind[0].upper()}{8 * width}")
        return StoredTensor(name, dtype, [*tensor.shape], width, flat.numpy)

    write_shards(folder, starmap(stored, tensors), shard_bytes)
