"""fp16's dynamic loss scale, which keeps small gradients from rounding to zero."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from toolkit.support import files

FILE, FORMAT_VERSION = "loss_scale.json", 1
GROWTH_STEPS = 1000
_SMALLEST, _LARGEST = 2.0**-16, 2.0**24


@dataclass
class LossScale:
    # The loss is a sum, so for 1,000 tokens this matches the usual initial 2^16 on a mean loss.
    value: float = 64.0
    good_steps: int = 0

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        """A checkpoint that was not trained in fp16 has no scale, and gets the default."""
        if not (checkpoint / FILE).exists():
            return cls()
        with files.read_versioned(checkpoint / FILE, FORMAT_VERSION) as stored:
            return cls(stored["value"], stored["good_steps"])

    def write(self, checkpoint: Path) -> None:
        files.write_versioned(checkpoint / FILE, FORMAT_VERSION, asdict(self))

    def lower(self) -> bool:
        """Halve the scale after an overflow. False once it is too low to be the cause."""
        self.value, self.good_steps = self.value / 2, 0
        return self.value >= _SMALLEST

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps >= GROWTH_STEPS:
            self.value, self.good_steps = min(2 * self.value, _LARGEST), 0
