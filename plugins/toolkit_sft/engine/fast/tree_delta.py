"""Gated DeltaNet over `Branches`: a node starts from the state in which its parent ended.

Its convolution needs the last few inputs before it too. Those are put in front of its own, as
tokens that write nothing.
"""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.training.torch.kernels import DeltaNet
from toolkit_sft.engine.branches import Branches
from toolkit_sft.engine.packing import similar_lengths


class _Plan(NamedTuple):
    batches: list[tuple[list[int], int]]
    """Nodes that run together, and their padded length."""
    inputs: Tensor
    """For each place in the batches, a row of: a zero, the past's last inputs, and this pass's."""
    gates: Tensor
    """Likewise, of a zero and this pass's gates."""
    outputs: Tensor
    """Each token's place in the batches."""
    last_inputs: Tensor

    def batched(self, x: Tensor, rows: Tensor) -> list[Tensor]:
        """One gather for all, since each would make a gradient as large as `x`."""
        parts = x.index_select(0, rows).split([len(nodes) * size for nodes, size in self.batches])
        return [
            part.unflatten(0, (-1, size))
            for part, (_, size) in zip(parts, self.batches, strict=True)
        ]


def mix(batch: Branches, kernel: DeltaNet, net: Any, qkv: Tensor, *gates: Tensor) -> Tensor:
    weight = net.conv1d.weight[:, 0]
    if _Plan not in batch.memo:
        batch.memo[_Plan] = _plan(batch, weight.shape[1] - 1)
    plan: _Plan = batch.memo[_Plan]
    shape = kernel.value_heads, kernel.key_size, kernel.value_size
    states: dict[int | None, Tensor] = {None: qkv.new_zeros(shape, dtype=torch.float32)}
    before = qkv[:0]
    if past := batch.past.tensors.get(net):
        before = past[0]
        states.update(enumerate(past[1:]))
    inputs = torch.cat([qkv.new_zeros(1, qkv.shape[1]), before, qkv])
    gates, outputs = tuple(F.pad(gate, (0, 0, 1, 0)) for gate in gates), []
    rows = plan.batched(inputs, plan.inputs), *(plan.batched(gate, plan.gates) for gate in gates)
    for (nodes, _), own, g, beta in zip(plan.batches, *rows, strict=True):
        start = torch.stack([states[batch.parents[node]] for node in nodes])
        out, ends = kernel.continued(own, weight, g, beta, start)
        states.update(zip(nodes, ends.unbind(), strict=True))
        outputs.append(out.flatten(0, 1))
    if batch.kept:
        last = inputs.index_select(0, plan.last_inputs)
        batch.keep(net, last, *(states[node] for node in range(batch.own.stop)))
    return torch.cat(outputs).index_select(0, plan.outputs)


def _plan(batch: Branches, context: int) -> _Plan:
    first, past = batch.starts[batch.own.start], context * batch.own.start
    last: dict[int | None, Any] = {None: np.zeros(context, np.int64)}
    last |= {node: 1 + context * node + np.arange(context) for node in range(batch.own.start)}
    inputs, gates = {}, {}
    for node in batch.own:
        own = 1 - first + np.asarray(batch.places(node))
        inputs[node] = np.concatenate([last[batch.parents[node]], past + own])
        gates[node], last[node] = np.concatenate([last[None], own]), inputs[node][-context:]

    def depth(node: int) -> int:
        return sum(at in batch.own for at in batch.path(node))

    batches: list[tuple[list[int], int]] = []
    for _, level in groupby(sorted(batch.own, key=depth), depth):
        lengths = {node: len(inputs[node]) for node in level}
        alone = [([node], length) for node, length in lengths.items()]
        batches += alone if batch.on_cpu else similar_lengths(lengths)
    sizes = {node: size for nodes, size in batches for node in nodes}
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    indices = (
        *([np.pad(x[n], (0, sizes[n] - len(x[n]))) for n in sizes] for x in (inputs, gates)),
        [starts[node] + np.arange(context, len(inputs[node])) for node in batch.own],
        [last[node] for node in range(batch.own.stop)],
    )
    return _Plan(batches, *(batch.index(np.concatenate(parts)) for parts in indices))
