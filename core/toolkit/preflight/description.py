"""A recipe's part of the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Description:
    """What the `describe` hook returns. Leave as None what cannot be known."""

    rows: Mapping[str, str] = field(default_factory=dict)
    """Lines of the plan by their labels, such as "Model" and "Data"."""
    total_parameters: int | None = None
    trainable_parameters: int | None = None
    memory_per_device_bytes: int | None = None
    """What a worker is sure to need. A device with less refuses the run."""
    checkpoint_bytes: int | None = None
    """The size of one checkpoint."""
    final_bytes: int | None = None
    """The size of `final/`. A disk with no room for it and one checkpoint refuses the run."""
    next_command: Sequence[str] = ()
    """A command that tries the trained model, shown when the run completes."""
