"""Takes one split's samples to ranks and to passes, with packing and shared prefixes if on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from toolkit_sft.data.batches import Packer, Passes
from toolkit_sft.data.prefixes import Costs, Pass, Sharer
from toolkit_sft.data.store import Split
from toolkit_sft.settings import SftSettings


@dataclass(frozen=True)
class Grouping:
    split: Split
    size: int
    """Of a micro-batch, without packing."""
    packs: bool
    packer: Packer
    sharer: Sharer | None

    @classmethod
    def of(
        cls, split: Split, s: SftSettings, size: int, is_fast: bool, costs: Costs | None
    ) -> Self:
        """With no `costs`, no prefix is shared."""
        sharer = Sharer.of(split, size, costs) if costs else None
        return cls(split, size, s.packing, Packer.of(split, size, is_padded=not is_fast), sharer)

    def over(self, split: Split) -> Self:
        """For other samples, within the same memory."""
        own = Packer.of(split, self.size, self.packer.is_padded)
        packer = replace(own, budget=self.packer.budget)
        sharer = self.sharer and replace(self.sharer, split=split, packer=packer)
        return replace(self, split=split, packer=packer, sharer=sharer)

    def deal(self, samples: Sequence[int], ranks: int) -> list[Passes]:
        """Each rank's micro-batches."""
        return [*map(self.micro_batches, (self.sharer or self.packer).shares(samples, ranks))]

    def micro_batches(self, samples: Sequence[int]) -> Passes:
        if self.packs:
            return self.packer.pack(samples)
        return [[*samples[at : at + self.size]] for at in range(0, len(samples), self.size)]

    def shared(self, micro_batches: Sequence[Sequence[int]]) -> list[Pass] | None:
        """Passes to run in their place, if those share prefixes and are quicker."""
        return self.sharer.arrange(micro_batches) if self.sharer else None
