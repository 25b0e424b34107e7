"""A micro-batch: its examples end to end, T tokens in all, with no padding between them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Example = tuple[NDArray[np.int64], NDArray[np.bool_]]  # Its ids, and which are supervised.
_GPU_MULTIPLE = 128  # cuDNN builds a plan for each length that it meets, and keeps it.
_MOST_SLOTS = 1.5  # In a padded batch, for each real token.


class Packing:
    counts: Tensor | None = None
    """How many sequences each of `labels` stands for, if any stands for several."""

    def __init__(self, examples: Sequence[Example], device: torch.device, most: int = 0) -> None:
        """On a GPU a lone example is padded at its end, to at most `most` tokens."""
        self.on_cpu, self.tokens = device.type == "cpu", sum(len(ids) for ids, _ in examples)
        if len(examples) == 1 and not self.on_cpu:  # Pad once here, not in every layer.
            ids, learnt = examples[0]
            rest = (0, min(-len(ids) % _GPU_MULTIPLE, max(0, most - len(ids))))
            examples = [(np.pad(ids, rest), np.pad(learnt, rest))]
        ids, supervised = (np.concatenate(column) for column in zip(*examples, strict=True))
        self.lengths = [len(tokens) for tokens, _ in examples]
        self.scored_counts = [int(learnt.sum()) for _, learnt in examples]
        targets = np.flatnonzero(supervised)  # Never an example's first token: that is prompt.
        positions = np.concatenate([np.arange(length) for length in self.lengths])
        rows = np.repeat(np.arange(len(examples)), self.lengths)

        self._device, self._positions = device, positions
        self.ids, self.positions, self.rows = map(self._sent, (ids, positions, rows))
        self.scored, self.labels = self._sent(targets - 1), self._sent(ids[targets])
        """The positions whose next token is supervised, and those next tokens."""
        self.targets = len(targets)

    @property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def bounds(self) -> Tensor:
        """Where each example starts, and then T."""
        return self._sent(np.cumsum([0, *self.lengths], dtype=np.int32))

    def padded(self, x: Tensor) -> Tensor:
        """[T, ...] to [B, S, ...].

        Padding is on the right, where no causal layer sees it, recurrent ones included. So its id
        does not matter, no mask is needed, and attention keeps its fastest kernel.
        """
        shape = len(self.lengths), max(self.lengths)
        blank = x.new_zeros(math.prod(shape), *x.shape[1:])
        return blank.index_copy_(0, self._places(shape[1]), x).unflatten(0, shape)

    def unpadded(self, x: Tensor, scored: bool = False) -> Tensor:
        """[B, S, ...] to [T, ...], or to the supervised positions only."""
        places = self._places(x.shape[1])
        return x.flatten(0, 1).index_select(0, places[self.scored] if scored else places)

    def apart(self, mix: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Call the causal `mix` ([B, S, ...] in and out) so that examples do not see each other."""
        if len(self.lengths) == 1:
            return mix(*(x[None] for x in tensors)).squeeze(0)
        if self.on_cpu:
            examples = zip(*(x.split(self.lengths) for x in tensors), strict=True)
            return torch.cat([mix(*(x[None] for x in example)).squeeze(0) for example in examples])
        shapes, places = self._batches  # A GPU would idle between each example's kernels.
        sizes = [*map(math.prod, shapes)]

        def batched(x: Tensor) -> list[Tensor]:
            parts = x.new_zeros(sum(sizes), *x.shape[1:]).index_copy_(0, places, x).split(sizes)
            return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

        mixed = [mix(*batch).flatten(0, 1) for batch in zip(*map(batched, tensors), strict=True)]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).index_select(0, places)

    @cached_property
    def _batches(self) -> tuple[list[tuple[int, int]], Tensor]:
        """The shapes of a few padded batches of similar lengths, and each token's place in them."""
        starts, shapes, end = [0] * len(self.lengths), [], 0
        for group, length in similar_lengths(dict(enumerate(self.lengths))):
            shapes.append((len(group), length))
            for row in group:
                starts[row], end = end, end + length
        return shapes, self._sent(np.repeat(starts, self.lengths) + self._positions)

    def _places(self, length: int) -> Tensor:
        return self.positions.add(self.rows, alpha=length)

    def _sent(self, array: NDArray[np.int64 | np.int32]) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)


def similar_lengths(lengths: Mapping[int, int]) -> Iterator[tuple[list[int], int]]:
    """Groups of the keys, each with the length to pad it to on a GPU."""
    groups: list[list[int]] = []
    for key in sorted(lengths, key=lambda key: -lengths[key]):
        joined = [lengths[each] for each in (*groups[-1], key)] if groups else []
        if joined and len(joined) * joined[0] <= _MOST_SLOTS * sum(joined):
            groups[-1].append(key)
        else:
            groups.append([key])
    for group in groups:
        longest = lengths[group[0]]
        yield group, longest + -longest % (_GPU_MULTIPLE if longest > _GPU_MULTIPLE else 32)
