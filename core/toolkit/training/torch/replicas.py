"""Data parallelism for a model that every worker holds whole, such as an adapter on its base."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.distributed.tensor import DTensor

_BUCKET = 1 << 24  # Elements: 64 MiB.


def sum_gradients(parameters: Iterable[Tensor]) -> None:
    """For a model that is not sharded: sum the gradients over all workers, once a step.

    Call it on every worker at the end of `backward`. A missing gradient counts as zero.
    """
    grads = []
    for parameter in parameters:
        if parameter.grad is None:  # Such as an expert that no token of this worker chose.
            parameter.grad = torch.zeros_like(parameter)
        if not isinstance(parameter, DTensor):  # FSDP has summed its own.
            grads.append(parameter.grad)
    for bucket in _buckets(grads) if dist.is_initialized() and dist.get_world_size() > 1 else ():
        if len(bucket) == 1:
            dist.all_reduce(bucket[0])
            continue
        flat = _flatten_dense_tensors(bucket)
        dist.all_reduce(flat)
        torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat, bucket))


def _buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.numel() > room:
            buckets.append([])
            room = _BUCKET
        buckets[-1].append(tensor)
        room -= tensor.numel()
    return buckets
