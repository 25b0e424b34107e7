"""The page's tables, as text. The template escapes it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import median
from typing import Any

from toolkit.report.charts import Curves
from toolkit.report.history import MOST_NOTES, Curve, History
from toolkit.settings.spellings import flag
from toolkit.support import units
from toolkit.support.redaction import redact_values

ABSENT = "\N{EN DASH}"
_PLACES = ("output_dir", "resume_from_checkpoint")  # They differ between any two runs.


@dataclass(frozen=True)
class Row:
    """One name, and its value in each run."""

    name: str
    values: list[str]
    differs: bool


def summary(history: History, train: Curves, held_out: Curves) -> dict[str, str]:
    def figure(curve: Curve | None, show: Callable[[Sequence[float]], str]) -> str:
        return show(curve.values) if curve else ABSENT

    planned = history.stored["settings"].get("max_steps", history.max_steps)
    best = history.best
    return {
        "Step": f"{history.step:,}" + (f" of {planned:,}" if type(planned) is int else ""),
        "Loss": figure(train.get("loss"), _first_and_last),
        "Held-out loss": figure(held_out.get("loss"), _first_and_last),
        "Best checkpoint": f"step {best.step:,}: {best.loss:.4f}" if best else ABSENT,
        "Median tokens/s": figure(train.get("tokens_per_second"), lambda v: f"{median(v):,.0f}"),
        "Peak memory": figure(train.get("peak_memory_bytes"), lambda v: units.size(max(v))),
        "Time": units.duration(sum(stretch.seconds for stretch in history.stretches)),
    }


def notes(history: History) -> list[tuple[str, str]]:
    """What went wrong, each with its severity: the latest first."""
    found = [
        (str(event.get("severity")), f"{event.get('message')} {event.get('fix') or ''}".strip())
        for event in reversed(history.findings)
    ]
    if (best := history.best) and (remarks := [*best.remarks()]):
        named = f"The best checkpoint is step {best.step:,}, with held-out loss {best.loss:.4f}."
        if best.in_final:
            remarks.append("final/ holds the best checkpoint's weights.")
        found.insert(0, ("info", " ".join([named, *remarks])))
    if steps := history.steps_without_loss():
        count = units.counted(len(steps), "step")
        found.insert(0, ("warning", f"The loss was not finite at {count}, first at {steps[0]:,}."))
    if history.status == "failed":
        found.insert(0, ("error", history.stretches[-1].reason or "The run failed."))
    if (more := len(found) + history.finding_count - len(history.findings) - MOST_NOTES) > 0:
        found[MOST_NOTES:] = [("info", f"events.jsonl has {more:,} earlier ones.")]
    return found


def launches(history: History) -> list[dict[str, str]]:
    return [
        {
            "began": moment(stretch.began),
            "steps": f"{stretch.first_step:,} to {stretch.last_step:,}",
            "time": units.duration(stretch.seconds),
            "status": stretch.status,
            "reason": stretch.reason,
        }
        for stretch in history.stretches
    ]


def settings(histories: Sequence[History]) -> list[Row]:
    def of(stored: Mapping[str, Any]) -> dict[str, Any]:
        stored = redact_values(stored)
        values = {"recipe": stored["recipe"], "--profile": stored.get("profile")}
        values |= {flag(name): value for name, value in stored["settings"].items()}
        return values | ({"after --": stored["extra_args"]} if stored.get("extra_args") else {})

    return _compare([of(history.stored) for history in histories], tuple(map(flag, _PLACES)))


def environment(histories: Sequence[History]) -> list[Row]:
    def of(stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"data fingerprint": stored.get("data_fingerprint"), **stored.get("versions", {})}

    return _compare([of(history.stored) for history in histories])


def moment(seconds: float | None) -> str:
    if seconds is None or not 0 < seconds < 2**37:  # datetime ends with the year 9999.
        return ABSENT
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")


def _compare(runs: Sequence[Mapping[str, Any]], ignored: tuple[str, ...] = ()) -> list[Row]:
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run):
        values = [_text(run.get(name)) for run in runs]
        rows.append(Row(name, values, len(set(values)) > 1 and name not in ignored))
    return rows


def _text(value: Any) -> str:
    if value is None or value == []:
        return ABSENT
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _first_and_last(values: Sequence[float]) -> str:
    return " \N{RIGHTWARDS ARROW} ".join(f"{v:.4f}" for v in (values[0], values[-1])[: len(values)])
