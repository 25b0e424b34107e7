"""Finds the cheapest settings that fit in memory: memory savers and, for `--fit`, micro-batch."""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.planning.capacity import MARGIN, Room
from toolkit.settings.common import Settings
from toolkit.settings.roles import MEMORY_SAVERS, Role, with_role
from toolkit.settings.spellings import as_flags
from toolkit.support import units


@dataclass(frozen=True)
class Choice:
    changes: Mapping[str, Any]
    peak_bytes: int

    def advice(self, settings: Settings, room: Room) -> str:
        if not room.holds(self.peak_bytes * (1 - MARGIN)):
            least = units.size(self.peak_bytes * room.workers)
            return (
                f"No micro-batch fits: the least is {least}. "
                "Use more or larger devices, shorter sequences, or a smaller model."
            )
        if not self.changes:
            return "--fit has nothing left to lower. Shorter sequences would leave more room."
        return (
            f"--fit chooses {shlex.join(as_flags(self.changes))} "
            f"({units.size(self.peak_bytes * room.workers)}), "
            f"and keeps the global batch at {settings.global_batch_size}."
        )


def choose(settings: Settings, room: Room, estimate: Callable[[Settings], int]) -> Choice:
    """For `--fit`: choose the micro-batch size and the memory savers."""
    return _first_to_fit(settings, _options(settings), room, estimate)


def choose_savers(
    settings: Settings, names: Sequence[str], room: Room, estimate: Callable[[Settings], int]
) -> list[str]:
    """Which of the switches `names` must be on."""
    settings = settings.model_copy(update=dict.fromkeys(names, False))
    return [*_first_to_fit(settings, _switched_on(settings, names), room, estimate).changes]


def _first_to_fit(
    settings: Settings,
    options: Iterable[dict[str, Any]],
    room: Room,
    estimate: Callable[[Settings], int],
) -> Choice:
    """The first option that fits with a margin, or else the one that needs the least memory."""
    tried = []
    for values in options:
        changes = {n: value for n, value in values.items() if value != getattr(settings, n)}
        tried.append(Choice(changes, estimate(settings.model_copy(update=changes))))
        if room.surely_holds(tried[-1].peak_bytes):
            return tried[-1]
    return min(tried, key=lambda choice: choice.peak_bytes)


def _options(settings: Settings) -> Iterator[dict[str, Any]]:
    """Cheapest first: more accumulation costs little, and recomputation a second forward pass."""
    share, now = (
        settings.global_batch_size // settings.data_parallel_size,
        settings.micro_batch_size,
    )
    low = [size for size in range(1, min(now, math.isqrt(share)) + 1) if share % size == 0]
    smaller = sorted({size for one in low for size in (one, share // one) if size < now})
    counts = [n for n in with_role(type(settings), Role.ACCUMULATION) if getattr(settings, n)]
    for switches in _switched_on(settings, with_role(type(settings), *MEMORY_SAVERS)):
        yield switches
        for size in reversed(smaller):
            passes = dict.fromkeys(counts, share // size)
            yield {"micro_batch_size": size, **passes, **switches}


def _switched_on(settings: Settings, names: Sequence[str]) -> list[dict[str, Any]]:
    """Every subset of the switches that are off, from none to all. Later names cost more."""
    combinations: list[dict[str, Any]] = [{}]
    for name in names:
        if getattr(settings, name, None) is False:
            combinations += [{**earlier, name: True} for earlier in combinations]
    return combinations
