"""What the `export_model` hook receives."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Export:
    source: Path
    """A run folder, a checkpoint, or any other folder that the user named."""
    format: str
    folder: Path
    """An empty folder to write in. It takes the name of `--output` once the hook has returned."""
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
