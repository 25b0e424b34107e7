"""The order of samples, as pure functions: no state to save, and no index to build.

Only integer arithmetic and a fixed hash are used, so the order is the same in every release of
every library. Changing it would change the data of every resumed run.
"""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

_ROUNDS = 6


def shuffled(position: int, size: int, seed: int | str) -> int:
    """The sample at `position`, where each epoch of `size` positions has its own permutation."""
    epoch, index = divmod(position, size)
    # A Feistel network permutes the integers of an even number of bits. Applying it until the
    # result is below `size` restricts it to a permutation of our range.
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_ROUNDS):
            digest = hashlib.blake2b(f"{seed}/{epoch}/{turn}/{right}".encode(), digest_size=8)
            left, right = right, left ^ (int.from_bytes(digest.digest()) & mask)
        index = left << half_bits | right
        if index < size:
            return index


class Blend:
    """Interleaves sources so that every stretch of the stream follows their weights closely."""

    def __init__(self, weights: Sequence[float]) -> None:
        if not weights or min(weights) <= 0:
            raise ValueError("a blend needs positive weights")
        self._totals = [Fraction(0)]
        for weight in weights:
            self._totals.append(self._totals[-1] + Fraction(str(weight)))

    def locate(self, position: int) -> tuple[int, int]:
        """The source that serves `position`, and how many positions it has served before."""
        totals, low, high = self._totals, 0, len(self._totals) - 1
        while high - low > 1:
            # The lower half of the sources has served floor(n × its share) of n positions.
            middle = (low + high) // 2
            share = (totals[middle] - totals[low]) / (totals[high] - totals[low])
            served = int(position * share)
            if int((position + 1) * share) > served:
                position, high = served, middle
            else:
                position, low = position - served, middle
        return low, position
