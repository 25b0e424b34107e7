"""The learning rate as a function of the step."""

import math

from toolkit.settings.common import Settings


def learning_rate(settings: Settings, step: int) -> float:
    """The rate of step `step`, from 1."""
    step, warmup = step - settings.schedule_lag, settings.warmup_steps
    if warmup and step <= warmup:
        return settings.learning_rate * step / warmup
    if settings.lr_decay_style == "constant":
        return settings.learning_rate
    progress = (step - warmup) / (settings.max_steps - warmup)
    linear = settings.lr_decay_style == "linear"
    remaining = 1 - progress if linear else (1 + math.cos(math.pi * progress)) / 2
    return settings.min_lr + remaining * (settings.learning_rate - settings.min_lr)
