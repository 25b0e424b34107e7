"""Which positions of a sequence a worker holds, their rotary angles, and what they attend to."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from toolkit.training.torch.kernels import CappedAttention
from toolkit_megatron.families.architecture import Architecture

Rotary = tuple[Tensor, Tensor]  # Cosines and sines, [S, 1, D / 2].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_YARN_TURNS = 32, 1  # Channels with more turns than the first are kept, and with fewer, slowed.


class Context:
    """A worker's part of each sequence: all of it, or its share among the ranks of `mesh`.

    P ranks cut a sequence into 2P chunks, and rank r takes the r-th from each end. Early queries
    see few keys and late ones many, so every rank has the same causal work.
    """

    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        self._mesh = mesh
        self.parts, self._rank = (mesh.size(), mesh.get_local_rank()) if mesh else (1, 0)

    def spans(self, length: int) -> list[range]:
        if self.parts == 1:
            return [range(length)]
        size, chunks = length // (2 * self.parts), (self._rank, 2 * self.parts - 1 - self._rank)
        return [range(chunk * size, (chunk + 1) * size) for chunk in chunks]

    def places(self, length: int, device: torch.device) -> Tensor:
        return torch.cat([torch.arange(s.start, s.stop, device=device) for s in self.spans(length)])

    def own(self, whole: Tensor) -> Tensor:
        """From [B, S], this worker's columns."""
        return torch.cat([whole[:, s.start : s.stop] for s in self.spans(whole.shape[1])], dim=1)

    def attention(
        self,
        kernel: CappedAttention,
        length: int,
        window: int | None,
        device: torch.device,
        starts: Tensor | None,
    ) -> Attend:
        attend = kernel.over(length, window, device, spans=self.spans(length), starts=starts)
        return partial(_over_all_keys, attend, self._mesh) if self._mesh else attend


def _over_all_keys(attend: Attend, mesh: DeviceMesh, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One all-gather brings every rank's keys and values. One reduce-scatter returns gradients."""
    mine = torch.stack([k, v]).unflatten(3, (2, -1))[None]  # [1, 2, B, G, 2 chunks, S / 2P, D]
    everyone = DTensor.from_local(mine, mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])
    early, late = everyone.unbind(4)
    k, v = torch.cat([*early, *late.flip(0)], dim=3)
    return attend(q, k, v)


def rotary_tables(arch: Architecture, slides: bool, places: Tensor, dtype: torch.dtype) -> Rotary:
    base, scaling = arch.rotary_base, arch.rope_scaling_type
    if slides and arch.rope_local_base_freq:
        base, scaling = arch.rope_local_base_freq, "none"
    channels = torch.arange(0, arch.kv_channels, 2, device=places.device).float()
    frequencies = 1 / base ** (channels / arch.kv_channels)
    if scaling != "none":
        kept = _share_kept(arch, frequencies)
        frequencies = (1 - kept) * frequencies / arch.rope_scaling_factor + kept * frequencies
    angles = torch.outer(places.float(), frequencies)[:, None]
    gain = 1 + 0.1 * math.log(arch.rope_scaling_factor) if scaling == "yarn" else 1
    return (angles.cos() * gain).to(dtype), (angles.sin() * gain).to(dtype)


def _share_kept(arch: Architecture, frequencies: Tensor) -> Tensor:
    """For each pair of channels, from 0 (slowed by the whole factor) to 1 (left as it is)."""
    if arch.rope_scaling_type == "linear":
        return torch.zeros_like(frequencies)
    assert arch.original_max_position_embeddings
    turns = arch.original_max_position_embeddings / (2 * math.pi)  # At a frequency of 1.
    if arch.rope_scaling_type == "llama3":
        low, high = arch.low_freq_factor, arch.high_freq_factor
        return ((turns * frequencies - low) / (high - low)).clamp(0, 1)
    # YaRN's ramp is linear in the index, between the pairs that make these many turns.
    fast, slow = (len(frequencies) * math.log(turns / n, arch.rotary_base) for n in _YARN_TURNS)
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), arch.kv_channels - 1)
    pairs = torch.arange(len(frequencies), device=frequencies.device)
    return 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
