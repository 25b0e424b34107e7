"""What the hooks that come after training receive."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.runs.run import Run


@dataclass(frozen=True)
class SavedModel:
    """The weights that a command was pointed at. The run may be live, so write nothing near it."""

    path: Path
    """A `final/`, a checkpoint, or a model's folder that belongs to no run."""
    step: int | None = None
    run: Run[Any] | None = None
    """As it was trained, in its present folder. `run.resume` is the checkpoint of `step`, if that
    is still there.
    """

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.run and self.run.resume and self.run.resume.path == self.path)


@dataclass(frozen=True)
class Generation:
    """What `toolkit generate` asks for."""

    prompt: str | None
    write: Callable[[str], None]
    """Shows the next piece of the text at once."""
    say: Callable[[str], None]
    """Shows a remark, apart from the text."""
    max_tokens: int = 256
    temperature: float | None = None
    """0 is greedy, and None is the model's own way."""
    seed: int = 0
    system: str | None = None
    device: str = "cpu"
