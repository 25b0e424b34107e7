"""Which sequences make up a step."""

from toolkit.data import shuffled
from toolkit_sft.settings import SftSettings


def batch_of(step: int, count: int, settings: SftSettings) -> list[int]:
    """Of `count` sequences. An epoch's last step takes what is left."""
    size = settings.global_batch_size
    epoch, batch = divmod(step - 1, settings.steps_per_epoch(count))
    positions = range(count)[batch * size : (batch + 1) * size]
    return [shuffled(epoch * count + at, count, settings.seed) for at in positions]
