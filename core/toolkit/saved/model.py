"""What the hooks that come after training receive."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.runs.run import Run


@dataclass(frozen=True)
class SavedModel:
    """The weights that a command was pointed at. The run may be live, so write nothing near it.

    Attributes:
        path: A `final/`, a checkpoint, or a model's folder that belongs to no run.
        step: The steps that it was trained for, if that is known.
        run: Its run, if it has one. `run.resume` is the checkpoint of `step`, if that still exists.
    """

    path: Path
    step: int | None = None
    run: Run[Any] | None = None

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.run and self.run.resume and self.run.resume.path == self.path)


@dataclass(frozen=True)
class Export:
    """What the `export_model` hook receives.

    Attributes:
        source: A run folder, a checkpoint, or any other folder that the user named.
        format: The value of `--format`.
        folder: An empty folder to write in. It takes the name of `--output` once the hook has
            returned.
        tensor_parallel: The tensor-parallel size to split for.
        pipeline_parallel: The number of pipeline stages to split for.
        saved: The weights that `source` stands for, and their run. The command always gives it.
        dtype: torch's name for the requested dtype. For "hf" and "merged", core casts any weights
            that the hook wrote in another dtype.
        say: Shows a remark.
    """

    source: Path
    format: str
    folder: Path
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    saved: SavedModel | None = None
    dtype: str | None = None
    say: Callable[[str], None] = print
