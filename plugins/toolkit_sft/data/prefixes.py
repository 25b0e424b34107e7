"""Finds the prefixes that a step's samples share, and arranges passes that compute each once.

The samples form a forest, whose nodes are runs of tokens. A pass holds whole trees if they fit.
Otherwise it holds the trunk of one, and stays in memory while later passes run its branches.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from toolkit_sft.data.batches import Packer
from toolkit_sft.data.store import Split

LEAST_GAIN = 0.05  # Of the work. A smaller gain would be lost to the overhead.
EXTRA_ROOM = 0.5  # Of the longest sequence. With none, a long trunk's branches would run singly.


class Costs(NamedTuple):
    """In tokens."""

    shortest: int
    """The shortest run that is worth a node of its own."""
    of_a_pass: int
    least_gain: float = LEAST_GAIN


CPU_COSTS, GPU_COSTS = Costs(16, 48), Costs(64, 512)  # A GPU waits for a short pass's launches.
UNFUSED_COSTS = Costs(256, 512, 0.3)  # On a GPU where sharing gives up the fused attention kernel.


@dataclass(eq=False)
class Node:
    """The tokens from `start` to `end` of every sample below it. It may have none."""

    start: int
    end: int
    children: Sequence["Node"] = ()
    sample: int | None = None
    """The sample that ends here, or whose answers are the children. Those stay in one pass."""
    answer: int = 0

    def __post_init__(self) -> None:
        below = self.children
        self.size: int = len(self) + sum(child.size for child in below)
        self.height: int = len(self) + max((child.height for child in below), default=0)
        """The fewest tokens that have to be in memory at once."""
        self.sequences: list[tuple[int, int]] = [pair for c in below for pair in c.sequences]
        """Each sample and answer that has these tokens."""
        if self.sample is not None:
            self.height, self.sequences = self.size, self.sequences or [(self.sample, self.answer)]

    def __len__(self) -> int:
        return self.end - self.start


class Link(NamedTuple):
    node: Node
    parent: Node | None
    """The nearest ancestor that has tokens. It is earlier in this pass, or in a trunk."""


@dataclass
class Pass:
    links: list[Link]
    branches: list["Pass"] = field(default_factory=list)
    """The passes that run between this one's forward and its backward."""

    @property
    def tokens(self) -> int:
        return sum(len(link.node) for link in self.links)


def every_pass(passes: Sequence[Pass]) -> Iterator[Pass]:
    for each in passes:
        yield each
        yield from every_pass(each.branches)


def tokens_in(passes: Sequence[Pass]) -> int:
    return sum(each.tokens for each in every_pass(passes))


@dataclass(frozen=True)
class Sharer:
    split: Split
    packer: Packer
    """For passes that share nothing."""
    room: int
    """The most tokens in memory at once."""
    costs: Costs

    @classmethod
    def of(cls, split: Split, micro_batch_size: int, costs: Costs) -> "Sharer":
        longest = split.longest(micro_batch_size, np.maximum)
        room = sum(longest) + int(EXTRA_ROOM * longest[0])
        packer = Packer.of(split, micro_batch_size, is_padded=False)
        return cls(split, packer, room, costs)

    def shares(self, samples: Sequence[int], ranks: int) -> list[list[int]]:
        """Each rank's samples. Relatives stay together, if that leaves the busiest rank less."""
        if ranks == 1 or not samples:
            return self.packer.shares(samples, ranks)
        order, stems, common = self._sorted(samples)
        sizes = [
            self._leaf(sample, stem, 0).size for sample, stem in zip(order, stems, strict=True)
        ]

        def added(at: int, before: int | None) -> int:
            """The tokens that a sample adds to a share whose last one is `before`."""
            shared = 0 if before is None else min(common[before:at])
            return sizes[at] - shared * (shared >= self.costs.shortest)

        def stretches(most: int) -> list[list[int]]:
            shares: list[list[int]] = [[0]]
            load = sizes[0]
            for at, more in enumerate(after_its_neighbour, start=1):
                if (load := load + more) > most:
                    shares.append([])
                    load = sizes[at]
                shares[-1].append(at)
            return shares

        def busiest(shares: list[list[int]]) -> int:
            return max(sum(map(added, share, [None, *share])) for share in shares)

        after_its_neighbour = [added(at, at - 1) for at in range(1, len(order))]
        loads = range(max(sizes), sum(sizes) + 1)
        least = loads[bisect_left(loads, True, key=lambda most: len(stretches(most)) <= ranks)]
        together = [*stretches(least), *([] for _ in range(ranks))][:ranks]
        by_size = Packer(sizes.__getitem__, self.room, False).shares(range(len(order)), ranks)
        best = min([*map(sorted, by_size)], together, key=busiest)
        return [[order[at] for at in share] for share in best]

    def arrange(self, micro_batches: Sequence[Sequence[int]]) -> list[Pass] | None:
        """Passes for the same samples, or None if the micro-batches are about as quick."""
        samples = [sample for batch in micro_batches for sample in batch]
        passes, tokens = self._passes(samples), sum(map(self.split.length, samples))
        apart = tokens + self.costs.of_a_pass * len(micro_batches)
        cost = sum(each.tokens + self.costs.of_a_pass for each in every_pass(passes))
        # The plan leaves no memory for a pair whose prompt is computed twice.
        pays = cost <= (1 - self.costs.least_gain) * apart or self.split.kind == "pairs"
        return passes if pays and tokens_in(passes) < tokens else None

    def _passes(self, samples: Sequence[int]) -> list[Pass]:
        order, stems, common = self._sorted(samples)

        def forest(first: int, last: int, start: int) -> list[Node]:
            """Of the samples from `first` to before `last`, which agree up to `start`."""
            apart = (at for at in range(first + 1, last) if common[at - 1] < start + shortest)
            trees = []
            for low, high in pairwise([first, *apart, last]):
                if high - low == 1:
                    trees.append(self._leaf(order[low], stems[low], start))
                else:
                    end = min(common[low : high - 1])
                    trees.append(Node(start, end, forest(low, high, end)))
            return trees

        shortest = self.costs.shortest
        return (
            self._fit([Link(n, None) for n in forest(0, len(order), 0)], self.room) if order else []
        )

    def _sorted(self, samples: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        """The samples in an order that has relatives side by side; how many tokens each may share;
        and how many each has in common with the next.
        """
        stems = {sample: self._stem(sample) for sample in samples}
        order = sorted(samples, key=lambda sample: (stems[sample].tobytes(), sample))
        common = [_common(stems[one], stems[other]) for one, other in pairwise(order)]
        return order, [len(stems[sample]) for sample in order], common

    def _stem(self, sample: int) -> NDArray[np.int64]:
        """An objective needs a whole answer's scores in one pass, so none of those is shared."""
        answers = self.split.answers(sample)
        ids = answers[0][0]
        if self.split.kind == "examples":
            return ids
        return ids[: min(min(_common(ids, other), on.argmax() - 1) for other, on in answers)]

    def _leaf(self, sample: int, stem: int, start: int) -> Node:
        lengths = self.split.lengths(sample)
        if len(lengths) == 1:
            return Node(start, lengths[0], sample=sample)
        answers = [Node(stem, end, (), sample, answer) for answer, end in enumerate(lengths)]
        return Node(start, stem, answers, sample)

    def _fit(self, trees: list[Link], room: int) -> list[Pass]:
        whole, passes = [], []
        for tree in trees:
            if tree.node.size <= room or tree.node.sample is not None:
                whole.append(tree)
            elif copies := self._with_own_roots(tree, room):
                whole += copies
            else:
                passes.append(self._trunk(tree, room))
        for group in _bins([tree.node.size for tree in whole], room):
            if links := [link for at in sorted(group) for link in _links(whole[at])]:
                passes.append(Pass(links))
        return passes

    def _with_own_roots(self, tree: Link, room: int) -> list[Link]:
        """Smaller trees, if a copy of the root in each costs less than a pass for it."""
        root, children = tree.node, tree.node.children
        sizes = [child.size for child in children]
        groups = _bins(sizes, room - len(root))
        if len(root) + max(sizes) > room or len(root) * (len(groups) - 1) > self.costs.of_a_pass:
            return []
        copies = (replace(root, children=[children[at] for at in group]) for group in groups)
        return [Link(copy, tree.parent) for copy in copies]

    def _trunk(self, tree: Link, room: int) -> Pass:
        """It follows the largest child while that is too large, and leaves its branches room."""
        trunk: list[Link] = []
        branches, heir = [tree], tree
        while True:
            trunk.append(heir)
            room -= len(heir.node)
            children = [Link(child, heir.node) for child in heir.node.children]
            branches = [*(link for link in branches if link is not heir), *children]
            heir = max(children, key=lambda link: link.node.size)
            others = max(link.node.height for link in branches if link is not heir)
            goes_on = heir.node.size > room >= len(heir.node) + others
            if not goes_on or heir.node.sample is not None:
                return Pass(trunk, self._fit(branches, room))


def _links(tree: Link) -> Iterator[Link]:
    """Depth first, without the nodes that have no tokens."""
    if len(tree.node):
        yield tree
    for child in tree.node.children:
        yield from _links(Link(child, tree.node if len(tree.node) else tree.parent))


def _bins(sizes: Sequence[int], room: int) -> list[list[int]]:
    """The indices of `sizes` in each."""
    return Packer(sizes.__getitem__, room, is_padded=False).pack(range(len(sizes)))


def _common(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
