"""Which samples a step takes. Changing this would change the data of every resumed run."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from toolkit.data import Blend, shuffled
from toolkit_sft.data.store import Split
from toolkit_sft.settings import SftSettings


class Order:
    def __init__(self, train: Split, settings: SftSettings) -> None:
        self._train, self._settings = train, settings
        self._rows = train.rows if settings.shuffle_unit == "rows" else None
        self._epochs: dict[str, tuple[int, NDArray[np.int64]]] = {}  # Each source's latest.

    def batch(self, step: int) -> list[int]:
        """The indices of a step's samples. An epoch's last batch may be short.

        An epoch has as many samples as the data. With weights, each source supplies its share of
        them, and goes through all of its own before it repeats any.
        """
        train, settings = self._train, self._settings
        size, count = settings.global_batch_size, len(train)
        epoch, batch = divmod(step - 1, settings.steps_per_epoch(count))
        positions = [epoch * count + at for at in range(count)[batch * size : (batch + 1) * size]]
        if len(train.weights) < 2:
            return [self._sample(at, range(count), str(settings.seed)) for at in positions]
        return [
            self._sample(at, range(*train.starts[source : source + 2]), f"{settings.seed}/{source}")
            for source, at in map(Blend(train.weights).locate, positions)
        ]

    def _sample(self, position: int, samples: range, seed: str) -> int:
        if self._rows is None:
            return samples[shuffled(position, len(samples), seed)]
        epoch, at = divmod(position, len(samples))
        if self._epochs.get(seed, (None,))[0] != epoch:
            first, last = self._rows.searchsorted([samples.start, samples.stop])
            self._epochs[seed] = epoch, _by_rows(self._rows[first : last + 1], f"{seed}/{epoch}")
        return int(self._epochs[seed][1][at])


def _by_rows(bounds: NDArray[np.int64], seed: str) -> NDArray[np.int64]:
    """One epoch's samples. Rows are sorted by SplitMix64: numpy's own shuffles may change."""
    key = np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8]))
    lots = np.arange(len(bounds) - 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        lots = (lots ^ (lots >> np.uint64(shift))) * np.uint64(factor)
    order = lots.argsort()
    sizes = np.diff(bounds)[order]
    return np.repeat(bounds[order] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
