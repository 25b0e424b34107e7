"""Groups a step's samples into each rank's passes, by their lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit_sft.data.store import Split

Passes = list[list[int]]
_MOST_PADDING = 0.25  # Of the real tokens in a pass.


@dataclass(frozen=True)
class Packer:
    """Groups sequences into passes that hold no more tokens than the largest micro-batch."""

    length: Callable[[int], int]
    budget: int
    is_padded: bool

    @classmethod
    def of(cls, split: Split, micro_batch_size: int, is_padded: bool) -> "Packer":
        if not is_padded:
            return cls(split.length, sum(split.longest(micro_batch_size)), is_padded)
        longest, count = split.longest(micro_batch_size, np.maximum), split.answer_count
        budget = count * len(longest) * longest[0]
        return cls(lambda sample: count * max(split.lengths(sample)), budget, is_padded)

    def shares(self, samples: Sequence[int], ranks: int) -> list[list[int]]:
        """Each rank's samples. The longest one left goes to the rank with the fewest tokens."""
        shares: list[list[int]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for sample in sorted(samples, key=self.length, reverse=True):
            rank = loads.index(min(loads))
            shares[rank].append(sample)
            loads[rank] += self.length(sample)
        return shares

    def pack(self, samples: Sequence[int]) -> Passes:
        """First fit, from the longest sequence down."""
        passes: Passes = []
        sizes: list[tuple[int, int]] = []  # Each pass's tokens, and its longest sequence.
        for sample in sorted(samples, key=self.length, reverse=True):
            length = self.length(sample)
            for at, (tokens, longest) in enumerate(sizes):
                if self._fits(tokens + length, (len(passes[at]) + 1) * longest):
                    passes[at].append(sample)
                    sizes[at] = tokens + length, longest
                    break
            else:
                passes.append([sample])
                sizes.append((length, length))
        return passes

    def _fits(self, tokens: int, padded: int) -> bool:
        if self.is_padded:
            return padded <= min(self.budget, (1 + _MOST_PADDING) * tokens)
        return tokens <= self.budget


def spread(passes: Passes, count: int) -> Passes:
    """At least `count` passes. The fullest are halved, and empty ones are the last resort."""
    passes = [*passes]
    while len(passes) < count and len(fullest := max(passes, key=len, default=[])) > 1:
        passes.remove(fullest)
        passes += [fullest[::2], fullest[1::2]]
    return passes + [[] for _ in range(count - len(passes))]
