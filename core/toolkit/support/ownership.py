"""What the toolkit may delete or replace: only what it made.

A run takes a folder only if none of the run's names is in use there. Later, whatever is in the way
of a checkpoint or of `final/` is moved to `superseded/`, since the user may have added to it.
"""

import json
import os
from collections.abc import Collection, Iterable
from datetime import datetime
from pathlib import Path

from toolkit.support import files

SUPERSEDED = "superseded"
RUN_ENTRIES = (
    *("run.json", "events.jsonl", "report.html", "slurm.sh"),
    *("checkpoints", "final", "logs", "prepared", "trackers", SUPERSEDED),
)
_WRITTEN_BY_A_RUN = (
    *("run.json", "events.jsonl", "prepared/*", "checkpoints/step-*"),
    *("logs/rank-*.log", "logs/launcher-*.log", "logs/msrun-*"),
)


def is_run_folder(folder: Path) -> bool:
    """Whether a run has taken this folder. A copy of one may lack the hidden `.control/`."""
    if any(folder.glob(".control/node-*")) or (folder / ".control" / "slurm.json").exists():
        return True
    try:
        stored = (folder / "run.json").is_file() and json.loads((folder / "run.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(stored, dict) and {"format_version", "recipe", "plugin"} <= stored.keys()


def in_the_way(folder: Path, also: Iterable[str] = ()) -> list[Path]:
    """Other programs' files that a run in this folder would overwrite."""
    if is_run_folder(folder):
        return []
    return [path for pattern in (*_WRITTEN_BY_A_RUN, *also) for path in folder.glob(pattern)]


def set_aside(folder: Path, paths: Iterable[Path]) -> None:
    """Move these paths of the run folder, where they exist, into one new folder of superseded/."""
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    for path in filter(os.path.lexists, paths):
        inside = path.relative_to(folder)
        # checkpoints/ may be on another disk, and a move must not become a copy.
        top = folder / inside.parts[0]
        elsewhere = path != top and top.stat().st_dev != folder.stat().st_dev
        target = (top if elsewhere else folder) / SUPERSEDED / stamp / inside
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)


def publish(folder: Path, written: Path, target: Path) -> None:
    """Give the complete folder `written` its name in the run folder."""
    set_aside(folder, [target])
    files.publish_folder(written, target)


def withdraw(folder: Path, path: Path, made: Collection[str]) -> Path:
    """Hide a folder that is to be deleted, after setting aside its files that are not in `made`.

    Returns its hidden name, under which no reader sees it half deleted.
    """
    found = [entry for entry in path.rglob("*") if entry.is_symlink() or not entry.is_dir()]
    set_aside(folder, [entry for entry in found if str(entry.relative_to(path)) not in made])
    return path.rename(files.partial_path(path))
