"""A pass whose runs of tokens continue one another, or those of a trunk that is still in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from toolkit_sft.data.prefixes import Link, Node, Pass
from toolkit_sft.engine.packing import Example, Packing

Sequences = Callable[[int], Sequence[Example]]  # A sample's.


@dataclass(frozen=True)
class Past:
    """What the trunks in memory leave for their branches."""

    links: Sequence[Link] = ()
    tensors: dict[Any, Sequence[Tensor]] = field(default_factory=dict)
    """By layer: its keys and values, or its recurrent states and its convolution's last inputs."""


NO_PAST = Past()


class Branches(Packing):
    """The nodes are numbered with the past's first, and so are their tokens."""

    def __init__(
        self,
        links: Sequence[Link],
        sequences: Sequences,
        device: torch.device,
        past: Past = NO_PAST,
        is_trunk: bool = False,
    ) -> None:
        self.on_cpu, self._device, self.past = device.type == "cpu", device, past
        self.kept = Past([*past.links, *links]) if is_trunk else None
        """A trunk's layers fill it in."""
        everything = [*past.links, *links]
        number: dict[Node | None, int] = {link.node: at for at, link in enumerate(everything)}
        self.parents = [number.get(link.parent) for link in everything]
        self.own = range(len(past.links), len(everything))
        self.starts: list[int] = np.cumsum([0, *(len(link.node) for link in everything)]).tolist()
        self.spans = [range(link.node.start, link.node.end) for link in everything]
        """Each node's positions in its sequences."""

        nodes = [link.node for link in links]
        self.lengths, self.tokens = [*map(len, nodes)], sum(map(len, nodes))
        ids = [sequences(n.sequences[0][0])[n.sequences[0][1]][0][n.start : n.end] for n in nodes]
        self._positions = np.concatenate(self.spans[self.own.start :])
        self.ids, self.positions = self._sent(np.concatenate(ids)), self._sent(self._positions)

        targets = [_targets(node, sequences) for node in nodes]
        self.scored_counts = [found.shape[1] for found in targets]
        scored = (n.sequences[0] for n, found in zip(nodes, targets, strict=True) if found.size)
        self.samples = [sample for sample, answer in scored if answer == 0]
        """Whose answers the labels are, in order, where none of those is shared."""
        places, labels, counts = np.concatenate(targets, axis=1)
        places += np.repeat(np.cumsum([0, *self.lengths[:-1]]), self.scored_counts)
        self.scored, self.labels = self._sent(places), self._sent(labels)
        self.counts = self._sent(counts) if (counts > 1).any() else None
        self.targets = int(counts.sum())

    @property
    def longest(self) -> int:
        return max(self.spans[at].stop for at in self.own)

    @cached_property
    def memo(self) -> dict[object, Any]:
        """Indices that the first layer works out, for the others."""
        return {}

    def path(self, node: int) -> list[int]:
        """From its root to itself."""
        path = [node]
        while (parent := self.parents[path[-1]]) is not None:
            path.append(parent)
        return path[::-1]

    def places(self, node: int) -> range:
        """Of its tokens, among the past's and this pass's."""
        return range(self.starts[node], self.starts[node + 1])

    def keep(self, layer: Any, *tensors: Tensor) -> None:
        if self.kept:
            self.kept.tensors.setdefault(layer, tensors)  # Not those of a recomputation.

    def index(self, values: ArrayLike, dtype: type = np.int64) -> Tensor:
        return self._sent(np.array(values, dtype))


def _targets(node: Node, sequences: Sequences) -> NDArray[np.int64]:
    """[3, targets]: a place in the node, the token after it, and how many sequences learn that."""

    def of_each() -> Iterator[NDArray[np.int64]]:
        for sample, answer in node.sequences:
            ids, supervised = sequences(sample)[answer]
            places = np.flatnonzero(supervised[node.start + 1 : node.end + 1])
            yield places << 32 | ids[node.start + 1 + places]

    both, counts = np.unique(np.concatenate([*of_each()]), return_counts=True)
    return np.stack([both >> 32, both & 0xFFFFFFFF, counts])


def run_passes(
    passes: Sequence[Pass],
    sequences: Sequences,
    device: torch.device,
    forward: Callable[[Branches], Tensor | None],
    past: Past = NO_PAST,
) -> None:
    """`forward` returns the loss to take the gradient of, if there is one.

    A trunk's branches run on detached copies of what it keeps. Their gradients add up there, and
    one backward pass then takes the sum through the trunk.
    """
    for each in passes:
        batch = Branches(each.links, sequences, device, past, is_trunk=bool(each.branches))
        roots: list[tuple[Tensor | None, Tensor | None]] = [(forward(batch), None)]
        if batch.kept:
            roots += _through_branches(each.branches, sequences, device, forward, batch.kept)
        if roots := [root for root in roots if root[0] is not None and root[0].requires_grad]:
            tensors, grads = zip(*roots, strict=True)
            torch.autograd.backward(tensors, grads)
        del batch, roots  # Before the next pass's tensors are made.


def _through_branches(
    passes: Sequence[Pass],
    sequences: Sequences,
    device: torch.device,
    forward: Callable[[Branches], Tensor | None],
    kept: Past,
) -> list[tuple[Tensor, Tensor]]:
    leaves: dict[Any, Sequence[Tensor]] = {
        layer: [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        for layer, tensors in kept.tensors.items()
    }
    run_passes(passes, sequences, device, forward, Past(kept.links, leaves))
    pairs = (pair for at in leaves for pair in zip(kept.tensors[at], leaves[at], strict=True))
    return [(made, leaf.grad) for made, leaf in pairs if leaf.grad is not None]
