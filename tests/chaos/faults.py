"""The faults, in a seeded order. One that ends a launch carries the moment at which it strikes."""

import random
from dataclasses import dataclass
from itertools import product

SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")
TARGETS = ("driver", "launcher", "worker")
MOMENTS = ("step", "save")
FULL_DISK = "full disk"
# These end no launch: they are done to the folder before one, or happen all through it.
TRUNCATED, FLIPPED = "truncated shard", "flipped byte"
TORN, OBSERVER = "torn last event", "raising observer"
SWAPPED, CACHE, FOREIGN = "swapped input", "damaged cache", "foreign file"


@dataclass(frozen=True)
class Blow:
    kind: str
    target: str
    moment: str
    after_steps: int
    rank: int
    point: int  # Which of a step's phases, or of a save's operations on files.
    delay: float

    def __str__(self):
        return f"{self.kind}{f' to the {self.target}' * bool(self.target)} in a {self.moment}"


class Deck:
    """Deals every kind once before any twice, going on about where `dealt` faults have left it."""

    def __init__(self, seed, dealt):
        self._seed, self.random = seed, random.Random(f"{seed}/{dealt}")
        disk = [(FULL_DISK, "", moment) for moment in MOMENTS]
        self._blows = self._shuffled([*product(SIGNALS, TARGETS, MOMENTS), *disk, *disk])
        self._others = self._shuffled([TRUNCATED, FLIPPED, TORN, OBSERVER, SWAPPED, CACHE, FOREIGN])
        for _ in range(dealt * 3 // 5):
            next(self._blows)
        for _ in range(dealt * 2 // 5):
            next(self._others)

    def blow(self, workers):
        kind, target, moment = next(self._blows)
        if workers == 1 and target == "launcher":  # A lone worker has none.
            target = "worker"
        rank = self.random.randrange(workers)
        points = 3 if moment == "step" or rank else 18  # Rank 0 also seals, syncs and renames.
        steps, point = self.random.randint(4, 9), self.random.randrange(points)
        return Blow(kind, target, moment, steps, rank, point, self.random.uniform(0, 0.005))

    def other(self):
        return next(self._others)

    def _shuffled(self, cards):
        order = random.Random(self._seed)
        while True:
            yield from order.sample(cards, len(cards))
