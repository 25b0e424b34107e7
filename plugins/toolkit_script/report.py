"""Public: what a training loop calls to report to `toolkit recipe script`.

Outside such a run every call does nothing, so the script still runs by itself. `metrics`,
`evaluation` and `checkpoint` act on rank 0 alone, and may be called on every rank.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import SupportsFloat

from toolkit_script import channel

__all__ = ["begin", "checkpoint", "evaluation", "metrics", "should_stop"]

_listeners: list[channel.Listener] = []


def begin(max_steps: int | None = None) -> Path | None:
    """Call before the loop. Returns the folder of the checkpoint to resume from, or None."""
    if not channel.folder():
        return None
    if max_steps:
        channel.send("length", max_steps=int(max_steps))
    return Path(os.environ[channel.RESUME]) if os.environ.get(channel.RESUME) else None


def metrics(step: int, loss: SupportsFloat, **more: SupportsFloat) -> None:
    """Log a training step. `step` counts the optimizer steps taken, from 1."""
    _log("metrics", step, {"loss": loss, **more})


def evaluation(step: int, loss: SupportsFloat, **more: SupportsFloat) -> None:
    """Log an evaluation. The checkpoint with the lowest `loss` is the run's best."""
    _log("eval", step, {"loss": loss, **more})


def checkpoint(step: int, path: str | os.PathLike[str]) -> None:
    """Copy a file, or a folder's contents, into a checkpoint of the run.

    Call it once every rank has finished writing `path`. The script may then overwrite `path`.
    """
    if not channel.folder() or channel.rank():
        return
    source, staged = Path(path), channel.staging(int(step))
    if staged.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{source} holds the run folder. Save the checkpoint in one of its own.")
    if (source / channel.MANIFEST).exists() or source.name == channel.MANIFEST:
        raise ValueError(f"{channel.MANIFEST} is the name of the run's own file. Use another.")
    if staged.exists():  # This step has just been reported.
        return
    try:
        if source.is_dir():
            shutil.copytree(source, staged)
        else:
            staged.mkdir(parents=True)
            shutil.copy2(source, staged)
    except BaseException:  # Or a second try would take it for reported.
        shutil.rmtree(staged, ignore_errors=True)
        raise
    channel.send("checkpoint", step=int(step), staged=staged.name)


def should_stop() -> bool:
    """Whether to save a checkpoint now and exit. Call it after each step, on every rank.

    Under `torch.distributed` it is a collective, so all ranks get the same answer. From the first
    call on, Ctrl+C and SIGTERM make it true, and do not interrupt the script.
    """
    if not channel.folder():
        return False
    if not _listeners:
        _listeners.append(channel.Listener())
    if stops := _listeners[0].should_stop():
        channel.send("stopping")
    return stops


def _log(event: str, step: int, values: dict[str, SupportsFloat]) -> None:
    if channel.folder() and channel.rank() == 0:
        numbers = {name: float(value) for name, value in values.items()}
        channel.send(event, step=int(step), values=numbers)
