"""The page's charts as plain data, downsampled so that a run of any length draws quickly."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from toolkit.report.history import Curve
from toolkit.runs.events import SOURCE_LOSS
from toolkit.support.redaction import redact

Curves = dict[str, Curve]
Point = tuple[int, float]  # A step and its value.
Lines = dict[str, dict[str, list[Point]]]  # By field, and then by the kind of line.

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


def downsampled(train: Curves, held_out: Curves) -> Lines:
    """The lines that one run adds to the charts."""
    return {
        name: dict(_lines(train.get(name), held_out.get(name), _look(name).noisy))
        for name in {**train, **held_out}
    }


def charts(runs: Sequence[Lines]) -> list[dict[str, Any]]:
    """A chart for each field that any run has."""
    found = dict.fromkeys(_chart_of(field) for run in runs for field in run)
    names = [name for name in _KNOWN if name in found] + [n for n in found if n not in _KNOWN]
    return [_chart(name, runs) for name in names]


def _chart_of(field: str) -> str:
    """Each data source's loss is drawn beside the whole loss."""
    return "loss" if field.startswith(SOURCE_LOSS) else field


def _look(name: str) -> _Look:
    return _KNOWN.get(name) or _Look(name.replace("_", " "))


def _chart(name: str, runs: Sequence[Lines]) -> dict[str, Any]:
    look = _look(name)
    lines = [
        {
            "run": number,
            "kind": kind,
            **({"source": redact(field.removeprefix(SOURCE_LOSS))} if field != name else {}),
            "x": [step for step, _ in points],
            "y": [float(f"{value / look.unit:.7g}") for _, value in points],
        }
        for number, run in enumerate(runs)
        for field, kinds in run.items()
        if _chart_of(field) == name
        for kind, points in kinds.items()
    ]
    return {"field": name, "title": look.title, "from_zero": look.from_zero, "lines": lines}


def _lines(
    train: Curve | None, held_out: Curve | None, noisy: bool
) -> Iterator[tuple[str, list[Point]]]:
    if train and noisy and len(train) > 2 * TREND_POINTS:
        yield "raw", _extremes(train)
        parts = _parts(train, TREND_POINTS)
        yield "trend", [(train.steps[at + len(part) // 2], fmean(part)) for at, part in parts]
    elif train:
        yield "train", _extremes(train)
    if held_out:
        yield "held-out", _extremes(held_out)


def _extremes(curve: Curve) -> list[Point]:
    """Downsample to each bucket's minimum and maximum, so no spike is lost, plus both ends."""
    if len(curve) <= MOST_POINTS:
        return list(zip(curve.steps, curve.values, strict=True))
    parts = _parts(curve, MOST_POINTS // 2 - 1)
    kept = {at + part.index(pick(part)) for at, part in parts for pick in (min, max)}
    return [(curve.steps[at], curve.values[at]) for at in sorted({0, *kept, len(curve) - 1})]


def _parts(curve: Curve, most: int) -> Iterator[tuple[int, Sequence[float]]]:
    """Buckets of values, each with the index of its first."""
    size = math.ceil(len(curve) / most)
    return ((at, curve.values[at : at + size]) for at in range(0, len(curve), size))
