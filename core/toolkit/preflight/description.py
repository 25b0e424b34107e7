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
    peak_memory_parts: Mapping[str, int] = field(default_factory=dict)
    """What the fullest worker holds at its peak, in bytes by name, such as "weights".

    Their sum and the framework's own share are the plan's estimate, which `--fit` works on.
    """
    hidden_state_bytes: int | None = None
    """Of one micro-batch. Where it is small, a CPU's allocator adds a share of the parts named
    "activations" and "gathered".
    """
    rehearsal_stand_ins: str | None = None
    """For `--rehearse`, a function of `(run, say)`, written as "package.module:name".

    It runs in the rehearsal's own process, in place of the `prepare` hooks, and returns
    `run.prepared`. It may replace what needs real values, and tells `say` of each replacement.
    """
    rehearsal_ranks: Sequence[int] = (0,)
    """The first of each run of ranks that hold alike, such as a pipeline's stages."""
