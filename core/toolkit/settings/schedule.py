"""The learning rate of each step, as Megatron's scheduler gives it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from toolkit.settings.common import DECAY_SETTINGS, Settings, redefines, warmup_count
from toolkit.settings.spellings import flag
from toolkit.support.findings import Finding, UserError

# From the share of the decay that is done, to the rate's place between its minimum and its peak.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_WSD_DECAYS: dict[str, Callable[[float], float]] = {
    **_DECAYS,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(settings: Settings, step: int) -> float:
    """The rate of step `step`, from 1."""
    step, warmup = step - settings.schedule_lag, settings.warmup_steps
    if warmup and step <= warmup:
        return settings.learning_rate * step / warmup
    if settings.lr_decay_style == "constant":
        return settings.learning_rate
    start, end = _decay_steps(settings)
    if step > end:
        return settings.min_lr
    decay = {**_DECAYS, **settings._schedules}.get(settings.lr_decay_style, _DECAYS["cosine"])
    if _is_wsd(settings):
        decay = _WSD_DECAYS[_cores(settings, "lr_wsd_decay_style")]
    remaining = decay(max(0, step - start) / (end - start))
    if not 0 <= remaining < math.inf:
        message = f"The schedule {settings.lr_decay_style} gives {remaining} at step {step}."
        raise UserError(message, "It must give a finite number, at least 0.", code="schedule")
    return settings.min_lr + remaining * (settings.learning_rate - settings.min_lr)


def describe_decay(settings: Settings) -> str:
    if (style := settings.lr_decay_style) == "constant":
        return style
    start, end = _decay_steps(settings)
    if _is_wsd(settings):
        shape = _cores(settings, "lr_wsd_decay_style")
        return f"stable until step {start:,}, {shape} to {settings.min_lr:g}" + _at(settings, end)
    return f"{style} to {settings.min_lr:g}" + _at(settings, end)


def check_schedule(settings: Settings, given: frozenset[str]) -> Iterator[Finding]:
    if settings.min_lr > settings.learning_rate:
        message = f"--min-lr {settings.min_lr} is above --learning-rate {settings.learning_rate}."
        yield Finding("error", "schedule", message, "Lower --min-lr.")
    if (count := warmup_count(settings) or 0) >= settings.max_steps:
        message = f"--warmup-steps {count} covers all {settings.max_steps:,} of the run's steps."
        yield Finding("warning", "schedule", message, "Lower it, or the rate will only rise.")
    start, end = _decay_steps(settings)
    if _is_wsd(settings) and start < settings.warmup_steps:
        message = f"The decay of {end - start:,} steps would start before the warm-up has ended."
        yield Finding("error", "schedule", message, "Lower --lr-wsd-decay-iters, or the warm-up.")
    elif _cores(settings, "lr_decay_iters") and end <= settings.warmup_steps:
        message = f"--lr-decay-iters {end} ends the decay before the warm-up has ended."
        yield Finding("error", "schedule", message, "It counts from step 0: raise it.")
    elif _is_wsd(settings) and start >= settings.max_steps:
        message = f"The run ends at step {settings.max_steps:,}, before its decay has begun."
        yield Finding(
            "warning", "schedule", message, "To decay in this run, lower --lr-decay-iters."
        )
    used = () if settings.lr_decay_style == "constant" else DECAY_SETTINGS[:1]
    for name in DECAY_SETTINGS[len(used) :] if not _is_wsd(settings) else ():
        if name in given and _cores(settings, name) != Settings.model_fields[name].default:
            message = f"{flag(name)} has no effect on the {settings.lr_decay_style} schedule."
            yield Finding("warning", "schedule", message, "Pass --lr-decay-style WSD, or drop it.")


def _decay_steps(settings: Settings) -> tuple[float, int]:
    """Where the decay starts, and where it ends."""
    end = _cores(settings, "lr_decay_iters") or settings.max_steps
    if _is_wsd(settings):
        return end - (_cores(settings, "lr_wsd_decay_iters") or max(1, round(0.1 * end))), end
    return settings.warmup_steps, end


def _at(settings: Settings, end: int) -> str:
    return f" at step {end:,}" * (end != settings.max_steps)


def _is_wsd(settings: Settings) -> bool:
    return settings.lr_decay_style == "WSD"


def _cores(settings: Settings, name: str) -> Any:
    """Core's default, if the recipe has a setting of its own under that name."""
    return (
        Settings.model_fields[name].default
        if redefines(settings, name)
        else getattr(settings, name)
    )
