"""Gated DeltaNet over `Branches`: a node starts from the state in which its parent ended.

Its convolution needs the last few inputs before it too. Those are put in front of its own, as
tokens that write nothing.
"""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.training.torch.kernels import DeltaNet
from toolkit_sft.engine.branches import Branches
from toolkit_sft.engine.packing import similar_lengths


class _Batch(NamedTuple):
    nodes: list[int]
    inputs: Tensor
    """[B, S] rows of: a zero, the past nodes' last inputs, and this pass's."""
    gates: Tensor
    """[B, S] rows of: a zero, and this pass's gates."""


class _Plan(NamedTuple):
    batches: list[_Batch]
    outputs: Tensor
    """Each token's place in the batches."""
    last_inputs: Tensor


def mix(batch: Branches, kernel: DeltaNet, net: Any, qkv: Tensor, *gates: Tensor) -> Tensor:
    weight = net.conv1d.weight[:, 0]
    if kernel.__class__ not in batch.memo:
        batch.memo[kernel.__class__] = _plan(batch, weight.shape[1] - 1)
    plan: _Plan = batch.memo[kernel.__class__]
    shape = kernel.value_heads, kernel.key_size, kernel.value_size
    states: dict[int | None, Tensor] = {None: qkv.new_zeros(shape, dtype=torch.float32)}
    before = qkv[:0]
    if past := batch.past.tensors.get(net):
        before = past[0]
        states.update(enumerate(past[1:]))
    inputs = torch.cat([qkv.new_zeros(1, qkv.shape[1]), before, qkv])
    gates, outputs = tuple(F.pad(gate, (0, 0, 1, 0)) for gate in gates), []
    # One gather for all batches. Each of its own would make a gradient as large as the whole.
    rows = _rows(inputs, plan, "inputs"), *(_rows(gate, plan, "gates") for gate in gates)
    for each, own, g, beta in zip(plan.batches, *rows, strict=True):
        start = torch.stack([states[batch.parents[node]] for node in each.nodes])
        out, ends = kernel.continued(own, weight, g, beta, start)
        states.update(zip(each.nodes, ends.unbind(), strict=True))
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

    batches, outputs, end = [], {}, 0
    for _, level in groupby(sorted(batch.own, key=depth), depth):
        lengths = {node: len(inputs[node]) for node in level}
        alone = [([node], length) for node, length in lengths.items()]
        for nodes, size in alone if batch.on_cpu else similar_lengths(lengths):
            padded = ([np.pad(x[n], (0, size - lengths[n])) for n in nodes] for x in (inputs, gates))
            batches.append(_Batch(nodes, *map(batch.index, padded)))
            for node in nodes:
                outputs[node], end = np.arange(end + context, end + lengths[node]), end + size
    places = np.concatenate([outputs[node] for node in batch.own])
    kept = np.concatenate([last[node] for node in range(batch.own.stop)])
    return _Plan(batches, batch.index(places), batch.index(kept))
