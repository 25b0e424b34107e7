"""The page's charts as plain data, downsampled so that a run of any length draws quickly."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean
from typing import Any

from toolkit.report.history import Point

Curves = dict[str, list[Point]]

MOST_POINTS = 2000
TREND_POINTS = 150


@dataclass(frozen=True)
class _Look:
    title: str
    unit: float = 1
    noisy: bool = True
    from_zero: bool = False


# In the page's order. Any other field is a task's own, and follows under its name.
_KNOWN = {
    "loss": _Look("Loss"),
    "lr": _Look("Learning rate", noisy=False, from_zero=True),
    "grad_norm": _Look("Gradient norm"),
    "tokens_per_second": _Look("Tokens per second", from_zero=True),
    "peak_memory_bytes": _Look("Peak memory, GiB", unit=2**30, noisy=False, from_zero=True),
    "step_seconds": _Look("Seconds per step", from_zero=True),
    "tokens": _Look("Tokens per step", from_zero=True),
}


def charts(runs: Sequence[tuple[Curves, Curves]]) -> list[dict[str, Any]]:
    """A chart for each field that any run has. A run is its training and its held-out curves."""
    found = dict.fromkeys(name for run in runs for curves in run for name in curves)
    names = [name for name in _KNOWN if name in found] + [n for n in found if n not in _KNOWN]
    return [_chart(name, runs) for name in names]


def _chart(name: str, runs: Sequence[tuple[Curves, Curves]]) -> dict[str, Any]:
    look = _KNOWN.get(name) or _Look(name.replace("_", " "))
    lines = [
        {
            "run": number,
            "kind": kind,
            "x": [step for step, _ in points],
            "y": [float(f"{value / look.unit:.7g}") for _, value in points],
        }
        for number, (train, held_out) in enumerate(runs)
        for kind, points in _lines(train.get(name, []), held_out.get(name, []), look.noisy)
    ]
    return {"field": name, "title": look.title, "from_zero": look.from_zero, "lines": lines}


def _lines(
    train: list[Point], held_out: list[Point], noisy: bool
) -> Iterator[tuple[str, list[Point]]]:
    if noisy and len(train) > 2 * TREND_POINTS:
        yield "raw", _extremes(train)
        yield "trend", [_mean(part) for part in _parts(train, TREND_POINTS)]
    elif train:
        yield "train", _extremes(train)
    if held_out:
        yield "held-out", _extremes(held_out)


def _extremes(points: list[Point]) -> list[Point]:
    """Downsample to each bucket's minimum and maximum, so no spike is lost, plus both ends."""
    if len(points) <= MOST_POINTS:
        return points
    parts = _parts(points, MOST_POINTS // 2 - 1)
    kept = {pick(part, key=itemgetter(1)) for part in parts for pick in (min, max)}
    return sorted({points[0], *kept, points[-1]})


def _mean(points: list[Point]) -> Point:
    return points[len(points) // 2][0], fmean(value for _, value in points)


def _parts(points: list[Point], most: int) -> list[list[Point]]:
    size = math.ceil(len(points) / most)
    return [points[start : start + size] for start in range(0, len(points), size)]
