"""What the `export_model` hook receives."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from toolkit.trained.model import SavedModel


@dataclass(frozen=True)
class Export:
    source: Path
    """A run folder, a checkpoint, or any other folder that the user named."""
    format: str
    folder: Path
    """An empty folder to write in. It takes the name of `--output` once the hook has returned."""
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    saved: SavedModel | None = None
    """The weights that `source` stands for, and their run. The command always gives it."""
    dtype: str | None = None
    """torch's name for the type that the user wants. Core casts what a hook leaves in another."""
    say: Callable[[str], None] = print
    """Shows a remark."""
