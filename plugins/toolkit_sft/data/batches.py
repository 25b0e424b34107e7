"""Which sequences a step takes, and how they are grouped into each rank's passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from toolkit.data import Blend, shuffled
from toolkit_sft.data.store import Split
from toolkit_sft.settings import SftSettings

Passes = list[list[int]]
_MOST_PADDING = 0.25  # Of the real tokens in a pass.


def batch_of(step: int, train: Split, settings: SftSettings) -> list[int]:
    """The indices of a step's sequences. An epoch's last batch may be short.

    An epoch has as many sequences as the data. With weights, each source supplies its share of
    them, and goes through all of its own before it repeats any.
    """
    size, count = settings.global_batch_size, len(train)
    epoch, batch = divmod(step - 1, settings.steps_per_epoch(count))
    positions = [epoch * count + at for at in range(count)[batch * size : (batch + 1) * size]]
    if len(train.weights) < 2:
        return [shuffled(position, count, settings.seed) for position in positions]
    chosen = []
    for source, served in map(Blend(train.weights).locate, positions):
        start, end = train.starts[source : source + 2]
        chosen.append(start + shuffled(served, end - start, f"{settings.seed}/{source}"))
    return chosen


@dataclass(frozen=True)
class Packer:
    """Groups sequences into passes that hold no more tokens than the largest micro-batch."""

    length: Callable[[int], int]
    budget: int
    is_padded: bool

    @classmethod
    def of(cls, split: Split, micro_batch_size: int, is_padded: bool) -> "Packer":
        longest = split.longest(micro_batch_size)
        return cls(
            split.length, len(longest) * longest[0] if is_padded else sum(longest), is_padded
        )

    def deal(self, samples: Sequence[int], ranks: int) -> list[Passes]:
        """Each rank's passes. The longest sequence left goes to the rank with the fewest tokens."""
        shares: list[list[int]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for sample in sorted(samples, key=self.length, reverse=True):
            rank = loads.index(min(loads))
            shares[rank].append(sample)
            loads[rank] += self.length(sample)
        return [*map(self.pack, shares)]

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
